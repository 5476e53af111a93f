"""The pages' logic against a real collector, without a browser."""

import html
import json
import re
from urllib.parse import parse_qsl

import pytest
from streamlit.testing.v1 import AppTest
from streamlit.util import calc_hash

from tailstop.config import budget_sheet
from tests.dashboard.conftest import CONFIG
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.waiting import eventually, free_port

ADMIN, AGENT = "an-admin-token-for-tests", "an-agent-token-for-tests"
TOKENS = {"TAILSTOP_ADMIN_TOKEN": ADMIN, "TAILSTOP_AGENT_TOKEN": AGENT}


def script():
    from tailstop.access import Access
    from tailstop_dashboard.app import main

    main(Access("127.0.0.1"))


class Page:
    def __init__(self, path="show", **query):
        self.app = AppTest.from_function(script, default_timeout=90)
        self.app._page_hash = calc_hash(path)  # switch_page knows only pages that are scripts
        self.app.query_params.update(query)
        self.run()

    def run(self):
        self.app.run()
        assert not self.app.exception, self.app.exception[0].message
        return self

    def widget(self, kind, label):
        return next(widget for widget in self.app.get(kind) if widget.label == label)

    def click(self, label):
        self.widget("button", label).click()
        return self.run()

    def set(self, kind, label, value):
        self.widget(kind, label).set_value(value)
        return self.run()

    def sign_in(self, token):
        self.widget("text_input", "Admin token").set_value(token)
        return self.click("Sign in")

    @property
    def text(self):
        markup = " ".join(each.proto.body for each in self.app.main.get("html") if "<script>" not in each.proto.body)
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())

    def rows(self, key):
        [table] = [each.proto for each in self.app.get("bidi_component") if each.proto.id.endswith(f"-{key}")]
        rows = json.loads(table.json)["rows"]
        return [[cell if isinstance(cell, str) else cell["text"] for cell in row["cells"]] for row in rows]


@pytest.fixture
def api(filled, monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", filled.url)
    filled.configure(CONFIG)
    eventually(lambda: [len(filled.get("config")["config"][name]) for name in ("rules", "budgets")] == [2, 2])
    return filled


def saved(api):
    return (api.home / "tailstop.yaml").read_text()


def test_the_tail_is_compared_with_the_period_before(api):
    page = Page(task="job")

    assert "120 runs" in page.text
    assert "Steps a run p50 4 ▲ 100% p95 7 ▲ 250% p99 30 ▲ 15x" in page.text
    assert "lookup_account" in page.rows("worst-runs")[0][2]


def test_two_releases_are_compared(api):
    page = Page(since="all", label="release=v1", versus="release=v2", by="tool")

    assert "compare them with release=v2: 119 runs" in page.text
    assert "p50 2 ▼ 50%" in page.text
    assert page.rows("breakdown")[0][:3] == ["read", "20", "10"]


@pytest.mark.parametrize(("pick", "steps"), [("steps_10_32", ["30", "12"]), ("usd_0.08_inf", ["60", "30"])])
def test_a_selection_in_the_url_lists_its_runs(api, pick, steps):
    assert [row[3] for row in Page(task="job", pick=pick).rows("worst-runs")] == steps


def test_runs_are_filtered_sorted_and_paged(api):
    page = Page("runs", task="job", where="steps >= 5", order="steps", page="3")

    assert "52 runs" in page.text
    assert [row[3] for row in page.rows("runs")] == ["30", "60"]


def test_runs_are_grouped_by_session(api):
    rows = Page("runs", sessions="True").rows("sessions")

    assert [row[:2] for row in rows] == [["chat-0", "40"], ["chat-1", "40"], ["chat-2", "39"]]


def test_a_filter_becomes_a_rule(api):
    [link] = Page("runs", task="job", where="steps > 20").app.get("page_link")
    page = Page(link.proto.page, **dict(parse_qsl(link.proto.query_string)))

    assert page.widget("text_input", "When").value == "steps > 20"
    assert page.widget("selectbox", "Task").value == "job"


@pytest.mark.parametrize(
    ("path", "query", "cause"),
    [
        ("runs", {"where": "step > 3"}, 'did you mean "steps"'),
        ("runs", {"since": "soon"}, '"soon" is neither a time'),
        ("runs", {"page": "99"}, "runs"),
        ("run", {"id": "nobody"}, 'There is no run "nobody"'),
        ("rules", {"edit": "nope"}, 'There is no rule named "nope"'),
        ("rules", {"when": "steps >"}, "end"),
        ("show", {"task": "unheard of", "pick": "steps_nan_x"}, "No run matches"),
    ],
)
def test_a_bad_url_is_explained(api, path, query, cause):
    assert cause in Page(path, **query).text


def test_the_outcome_is_marked_and_the_next_run_follows_the_list(api):
    send(api, run_spans("long", 3, task="pair"), run_spans("short", 1, task="pair"))
    page = Page("run", id="long", list="task=pair&order=-steps", at="0")
    page.set("button_group", "Outcome", "failure")

    assert api.get("runs/long")["outcome"] == "failure"
    page.set("button_group", "Outcome", None)
    assert api.get("runs/long")["outcome"] is None
    assert page.widget("button", "Previous").disabled
    send(api, *(run_spans(f"newer-{number}", 4, task="pair") for number in range(30)))
    assert page.click("Next").app.query_params["id"] == "short"


def test_a_live_run_shows_its_budget_and_is_resumed_with_twice_the_ceiling_that_it_hit(api):
    api.configure(CONFIG + "  - {name: short, task: capped, max_steps: 4}\n")
    eventually(lambda: len(api.get("config")["config"]["budgets"]) == 3)
    send(api, run_spans("under", 3, task="capped", ended=False), run_spans("over", 5, task="capped", ended=False))
    assert Page("runs", task="capped", status="running").rows("runs")[0][-2:] == ["3 of 4 steps", "Kill"]

    page = Page("run", id="over").click("Resume")
    assert page.widget("number_input", "Steps at most").value == 10
    page.widget("button", "Resume").click()  # AppTest reruns the whole page, so the dialog must open again
    page.click("Resume run")
    assert "5 of 10 steps" in page.text


def test_resume_refuses_a_ceiling_that_is_used_up_and_the_kills_reason_stays(api):
    def resume_with(steps):
        page = Page("run", id="halted").click("Resume")
        page.widget("number_input", "Steps at most").set_value(steps)
        page.widget("button", "Resume").click()
        return page.click("Resume run")

    send(api, run_spans("halted", 30, task="halted", ended=False))
    api.post("runs/halted/kill", reason="wrong customer")

    assert "“Steps at most” must be above the 30 steps" in " ".join(
        each.proto.body for each in resume_with(20).app.get("html")
    )
    assert re.search(r"Killed by manual at step 30\b.*wrong customer.* Resumed by", resume_with(40).text)


def test_a_run_without_calls_says_so(api):
    send(api, run_spans("idle", 0, task="idle"))

    assert "no model call and no tool call" in Page("run", id="idle").text


def test_a_rule_that_kills_is_saved_only_after_its_own_backtest(api):
    page = Page("rules", when="steps > 20", task="job")
    assert page.widget("button", "Save").disabled

    assert "Would have killed 2 runs" in page.click("Backtest").text
    assert page.set("text_input", "When", "steps > 40").widget("button", "Save").disabled
    page.app.query_params["hits_page"] = "2"  # paging must not reset the form
    page.click("Backtest").click("Save")

    assert "steps > 40" in saved(api)
    assert saved(api).startswith(CONFIG)


def test_a_window_rule_is_written_and_a_built_in_one_is_switched_off_and_restored(api):
    page = Page("rules", when="loop_rate > 0.05").set("button_group", "Then", "alert")
    assert "needs a window" in page.text
    page.set("text_input", "Over a window of", "15m").click("Save")
    Page("rules", edit="loop").set("toggle", "On", False).click("Save")
    assert [(row[0], row[4]) for row in Page("rules").rows("rules")[1:]] == [
        ("loop", "off"),
        ("loop_rate-0-05", "live"),
    ]

    page = Page("rules", edit="loop").click("Yes, take it out of the file")
    assert page.rows("rules")[1][4] == "live"


def test_a_form_keeps_another_persons_edit_of_another_entry(api):
    page = Page("rules", tab="budgets", edit="release-daily")
    api.configure(CONFIG + "  - {name: theirs, max_steps: 9}\n")
    page.set("number_input", "Dollars at most", 70.0).click("Save")

    budgets = {budget["name"]: budget for budget in api.get("config")["config"]["budgets"]}
    assert (budgets["theirs"]["max_steps"], budgets["release-daily"]["max_usd"]) == (9, 70)


def test_a_form_does_not_overwrite_another_persons_edit_of_its_entry(api):
    page = Page("rules", tab="budgets", edit="release-daily").set("number_input", "Dollars at most", 70.0)
    api.configure(theirs := CONFIG.replace("50", "600"))

    assert "someone else has changed this budget" in page.click("Save").text
    assert saved(api) == theirs


def test_the_yaml_editor_reports_faults_and_never_saves_over_a_change(api):
    page = Page("rules", tab="yaml").set("text_area", "tailstop.yaml", "rules:\n  - {name: a, then: kill}\n")
    assert ":2:" in page.click("Save").text
    assert saved(api) == CONFIG

    page.set("text_area", "tailstop.yaml", CONFIG + "# mine\n")
    api.configure(CONFIG + "# theirs\n")
    assert "Someone else has changed the file" in page.run().text
    assert page.widget("button", "Save").disabled

    page.click("Load theirs").set("text_area", "tailstop.yaml", CONFIG + "# both\n").click("Save")
    assert saved(api) == CONFIG + "# both\n"


def test_a_sheet_is_shown_and_then_saved(api):
    page = Page("rules", tab="budgets")
    sheet = ",".join(budget_sheet.COLUMNS) + "\nticket,10,2000,0.5,TRUE\n"
    page.widget("file_uploader", "Budget sheet").set_value(("budgets.csv", sheet.encode(), "text/csv"))

    assert page.run().rows("sheet")[0][1].startswith("$0.50")
    assert "ticket" not in saved(api)
    page.click("Save these budgets")
    assert "ticket" in saved(api)
    assert "in the sheet" not in page.text


def test_suggestions_are_saved_in_shadow(api):
    api.configure(CONFIG + "rules: [{name: suggested-earlier, when: steps > 1, then: kill}]\n")
    Page("rules", tab="suggestions").click("Suggest").click("Save in shadow")

    config = api.get("config")["config"]
    added = config["rules"][2:] + config["budgets"][2:]
    assert added
    assert all(entry.get("shadow") or (entry["then"], entry.get("notify")) == ("alert", []) for entry in added)


def test_a_new_webhook_gets_a_test_that_the_alerts_page_shows(api):
    page = Page("rules", tab="webhooks", new="1")
    page.set("text_input", "Name", "oncall").set("text_input", "URL", f"http://127.0.0.1:{free_port()}/").click("Save")
    page = Page("alerts")
    page.widget("menu_button", "Send a test").click("oncall")

    assert page.run().rows("deliveries")[0][2] == "oncall"
    assert page.rows("budgets")[0][:2] == ["release-daily", "release v2"]


def test_a_collector_that_is_down_gives_one_line(monkeypatch):
    monkeypatch.setenv("TAILSTOP_URL", url := f"http://127.0.0.1:{free_port()}")

    assert Page().text == f"The collector at {url} does not answer; start it with tailstop up"


def test_only_the_viewers_admin_token_opens_the_empty_store(home, monkeypatch):
    with Collector(home, env=TOKENS) as collector:
        monkeypatch.setenv("TAILSTOP_URL", collector.url)
        monkeypatch.setenv("TAILSTOP_TOKEN", ADMIN)
        page = Page()

        assert "not the admin token" in page.sign_in(AGENT).text
        assert "No runs yet" in page.sign_in(ADMIN).text
        assert collector.url in page.app.code[0].value
        assert not page.app.query_params
        assert "Sign in" in Page().text


def test_a_dashboard_with_tokens_guards_a_collector_that_has_none(api, monkeypatch):
    for name, token in TOKENS.items():
        monkeypatch.setenv(name, token)

    assert "not the admin token" in Page("runs").sign_in("guess").text


def test_a_daily_budget_must_say_whose_it_is_and_can_be_switched_off(api):
    page = Page("rules", tab="budgets", new="1").set("text_input", "Name", "daily")
    page.set("number_input", "Dollars at most", 0.05).set("selectbox", "Starts again every", "day")
    assert "Choose under For each" in page.click("Save").text
    assert saved(api) == CONFIG

    page.set("selectbox", "For each", "all").set("toggle", "On", False).click("Save")
    assert (
        saved(api) == CONFIG + "  - name: daily\n    per: all\n    every: day\n    max_usd: 0.05\n    enabled: false\n"
    )


def test_a_secret_is_not_taken_for_a_variable_and_an_unset_variable_shows(api):
    page = Page("rules", tab="webhooks", new="1").set("text_input", "Name", "oncall")
    page.set("text_input", "URL", f"http://127.0.0.1:{free_port()}/")
    assert "not the secret itself" in page.set("text_input", "Variable with the signing secret", "s3cr3t+/=").text

    page.set("text_input", "Variable with the signing secret", "NOT_SET_ANYWHERE").click("Save")
    assert "not set, so nothing is sent" in page.app.get("bidi_component")[0].proto.json
