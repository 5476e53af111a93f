import json

import pytest
from click.testing import CliRunner

from tailstop.config.budget_sheet import SheetError, parse
from tailstop.config.file import ConfigFile
from tailstop.core.budgets import Budget
from tailstop_cli.main import main
from tests.ledger.world import run, writing

HEADER = "Deliverable_ID,Expected_LLM_Calls,Max_Tokens_Per_Call,Cost_Ceiling_USD,Hard_Stop_Flag\n"
PLAIN = HEADER + "007,2,4000,1.50,true\nRésumé,1200,,1250.75,false\n"
BUDGETS = [
    Budget(name="007", deliverable="007", max_usd=1.5, max_output_tokens=4000, expected_steps=2),
    Budget(name="Résumé", deliverable="Résumé", max_usd=1250.75, expected_steps=1200, then="alert"),
]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        (HEADER + '007, 2.0, "4,000", $1.50, Yes\n,,,,\n\nRésumé,"1,200",,"$1,250.75",NO\n').encode(),
        (
            "Budgets, Q3;;;;;\n\n"
            "hard stop flag;DELIVERABLE_ID;Notes;expected_llm_calls;Max Tokens per Call;Cost Ceiling (USD)\n"
            "TRUE;007;ok;2;4.000;1,50 $\nFALSE;Résumé;;1\u00a0200;;1.250,75\n"
        ).encode(),
    ],
)
def test_a_sheet_reads_the_same_however_it_was_saved(data):
    assert parse(data) == BUDGETS


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (HEADER + "a,1,1,1,yes\n\nb,1,1,lots,yes", 'row 4: Cost_Ceiling_USD "lots"'),
        (HEADER + "a,1,1,-1,yes", 'row 2: Cost_Ceiling_USD "-1"'),
        (HEADER + "a,1,1,€5,yes", 'row 2: Cost_Ceiling_USD "€5"'),
        (HEADER + "a,1,1,,yes", "row 2: Cost_Ceiling_USD is empty"),
        (HEADER + "a,1.5,1,1,yes", "row 2: Expected_LLM_Calls .* whole number"),
        (HEADER + "a,1,1,1,maybe", "row 2: Hard_Stop_Flag is 'maybe'"),
        (HEADER + "a,1,1,1,1,50", "row 2: it has more cells"),
        (HEADER + "a,1,1,1,yes\na,1,1,2,yes", "row 3: .* also in row 2"),
        (HEADER.replace(",", ";") + "a;1;1;1,500;yes", "row 2: .* two ways"),
        (HEADER.replace(",Hard_Stop_Flag", ""), "Hard_Stop_Flag is missing"),
        (HEADER, "no row under the header"),
        ("", "no row is a header"),
        ("PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_fault_is_named_with_its_row(text, fault):
    with pytest.raises(SheetError, match=fault):
        parse(text.encode())


def test_other_rows_settle_what_a_mark_means():
    sheet = HEADER.replace(",", ";") + "a;1;1;1,500;yes\nb;1;1;0,25;yes"
    assert [budget.max_usd for budget in parse(sheet.encode())] == [1.5, 0.25]


def test_an_imported_sheet_is_merged_and_enforced(local, home):
    (home / "sheet.csv").write_text(PLAIN)
    (home / "tailstop.yaml").write_text("# ours\nbudgets:\n  - {name: daily, per: all, every: month, max_usd: 99}\n")
    command = ["budgets", "import", str(home / "sheet.csv")]
    printed = CliRunner().invoke(main, command).stdout
    for _ in range(2):
        assert CliRunner().invoke(main, [*command, "--write"]).exit_code == 0
    assert ConfigFile().current().budgets[1:] == BUDGETS
    assert ConfigFile().read()[0].startswith("# ours")

    local.configure(printed)
    assert local.admit(run("capped", "007"), writing()).output_limit == 4000
    assert local.calls_that_pass(9, run(labels={"deliverable": "007"}), 0.5) == 3
    assert [flag.rule for flag in local.state().flags] == ["007.expected"]


def test_the_use_command_shows_shared_budgets(local):
    local.configure("budgets: [{name: chat, per: session, max_usd: 2}]")
    local.call(run(session="[red]s"), 0.5)
    assert CliRunner().invoke(main, ["budgets", "use"]).output.split("\n")[1].split()[:4] == [
        "chat",
        "session",
        "[red]s",
        "25%",
    ]
    assert json.loads(CliRunner().invoke(main, ["budgets", "use", "--json"]).output)["budgets"][0]["cost_usd"] == 0.5


def test_a_sheet_that_asks_for_a_shared_budget_is_refused():
    sheet = HEADER.strip() + ",Per,Every\na,1,1,5,yes,run,\nb,1,1,5,yes,team,day\n"

    with pytest.raises(SheetError, match=r'^the sheet: row 3: Per is "team"'):
        parse(sheet.encode())
