"""The transcript and the comparison, through the API and `tailstop show`, on both stores."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tests.support.agent_spans import STEP_USD, send
from tests.support.collector import Collector
from tests.support.conversations import LONG_RESULT, Script, refund, session, team

CAPTURES = Path(__file__).parents[1] / "normalize" / "captures"
USUAL = ["find", "check", "pay"]


@pytest.fixture(scope="module")
def api(tmp_path_factory, new_store):
    with Collector(tmp_path_factory.mktemp("transcript"), env={"TAILSTOP_STORE": new_store()}) as collector:
        good = [refund(f"good-{size}", USUAL, tokens=size) for size in (900, 1000, 1100)]
        bad = refund("bad", ["find", "check", "lookup", *["pay!"] * 7])
        send(collector, session(), session("bare", tool_spans=False), session("blind", text=False), team(), *good, bad)
        yield collector


def rows(api, run_id, **query):
    return api.get(f"runs/{run_id}/transcript", limit=1000, **query)["rows"]


def said(row):
    return [(message["role"], message["content"]["text"]) for message in row["messages"]]


@pytest.mark.parametrize("run_id", ["session", "bare"])
def test_each_row_has_only_what_is_new_and_a_result_stands_with_its_call(api, run_id):
    read = api.get(f"runs/{run_id}/transcript", limit=1000)
    first, long, answer, parallel, *_ = read["rows"]

    assert [(turn["step"], turn["steps"]) for turn in read["turns"]] == [(1, 3), (4, 77)]
    assert [(row["step"], said(row)) for row in read["rows"] if row["messages"]] == [
        (1, [("user", "The totals are wrong.")]),
        (4, [("user", "Then fix it.")]),
    ]
    [call] = first["calls"]
    assert (call["tool"], call["subject"], call["result"]["text"]) == ("Read", "cart.py limit=20", '{"price": 1.10}')
    assert (answer["reply"]["text"], answer["calls"]) == ("It is the rounding.", [])
    assert [call["result"]["text"] for call in parallel["calls"]] == ["cart.py", "Error: no lint", "RATE = 7"]
    assert len(long["calls"][0]["result"]["text"]) < 1000 < long["calls"][0]["result"]["chars"]
    assert rows(api, run_id, step=2)[1]["calls"][0]["result"]["text"] == LONG_RESULT
    assert sum(row["cost_usd"] for row in read["rows"]) == pytest.approx(api.get(f"runs/{run_id}")["cost_usd"])
    assert {"Read", "Bash", "Grep", "Edit"} < {cell["lane"] for cell in api.get("charts/run", id=run_id)["strip"]}


def test_repeats_fold_and_the_open_step_leaves_its_fold(api):
    def ending(**query):
        return [(row["step"], row["last_step"]) for row in rows(api, "session", **query) if row["step"] > 71]

    assert ending() == [(72, 72), (73, 79), (80, 80)]
    assert ending(step=75) == [(72, 72), (73, 74), (75, 75), (76, 79), (80, 80)]
    assert ending(fold="false") == [(step, step) for step in range(72, 81)]
    assert rows(api, "session")[-2]["cost_usd"] == pytest.approx(7 * STEP_USD)
    read = api.get("runs/session/transcript", step=30, limit=25)
    assert (read["pages"], read["page"], read["rows"][0]["step"]) == (3, 2, 26)


def test_landmarks(api):
    found = api.get("runs/session/transcript")["landmarks"]

    assert (found["errors"], found["loops"], found["costliest"][0]) == ([4, *range(72, 80)], [72], 70)


@pytest.mark.parametrize("run_id", ["session", "bare"])
@pytest.mark.parametrize(
    ("search", "steps"),
    [("THE VERY END", [2]), ("totals", [1]), ('"price": 1.10', [1]), ("grep", [4]), ("9 größe", range(9, 70, 10)),
     ("gen_ai", [])],
)  # fmt: skip
def test_a_search_finds_the_step_that_brought_the_text_and_not_those_that_carry_it(api, run_id, search, steps):
    found = rows(api, run_id, search=search)

    assert [row["step"] for row in found] == list(steps)
    assert all(json.dumps(search.lower())[1:-1] in json.dumps(row).lower() for row in found)


def test_parallel_calls_keep_their_own_failures_and_bars(api):
    row = rows(api, "session")[3]
    bars = [bar for bar in api.get("charts/run", id="session")["waterfall"] if bar["slot"] > 1]

    assert row["parallel"]
    assert [call["failed"] for call in row["calls"]] == [False, True, False]
    assert [(bar["name"], bar["failed"]) for bar in bars] == [("Bash", True), ("Read", False)]


def test_every_call_of_a_large_reply_can_be_opened_in_order(api):
    calls = [
        ("fetch", {"url": f"page-{place}"}, "Error: gone" if place == 50 else f"text {place}") for place in range(60)
    ]
    send(api, Script("wide").says("Go.").step(*calls).ended())
    [closed], [opened] = rows(api, "wide"), rows(api, "wide", step=1)

    assert (closed["calls"][-1]["subject"], len(closed["calls"]) + closed["more_calls"]) == ("page-50", 60)
    assert [call["subject"] for call in opened["calls"]] == [f"page-{place}" for place in range(60)]


def test_a_prompt_that_carries_the_history_as_one_text_shows_its_new_end(api):
    script, prompt = Script("react"), "You solve puzzles.\n" * 2000
    for step in range(3):
        script.histories.clear()
        prompt += f"Observation {step}\n"
        script.says(prompt).step(reply=f"Action {step}")
    send(api, script.ended())

    assert [said(row) for row in rows(api, "react")[1:]] == [[("user", f"… Observation {n}\n")] for n in (1, 2)]


def test_agents_form_a_tree_by_who_started_whom(api):
    agents = api.get("runs/team/transcript")["agents"]
    names = [agent["name"] for agent in agents]
    started = [("planner", "flights"), ("planner", "hotels"), ("hotels", "prices"), ("planner", "cars")]

    assert [(names[agent["parent"]], agent["name"]) for agent in agents[1:]] == started
    assert [agent["steps"] for agent in agents] == [2] * 5
    moves = api.get("charts/run", id="team")["moves"]["agents"]
    assert sorted((move["source"], move["target"]) for move in moves) == sorted(started)
    own = rows(api, "team", agent=names.index("prices"))
    assert [call["result"]["text"] for row in own for call in row["calls"]] == ["prices 0", "prices 1"]


def test_without_text_the_calls_and_failures_remain(api):
    read = api.get("runs/blind/transcript")

    assert not read["has_text"]
    assert [(call["tool"], call["failed"]) for call in read["rows"][3]["calls"]][:2] == [
        ("Grep", False),
        ("Bash", True),
    ]


def test_a_transcript_follows_its_run(api):
    script = Script("growing").says("Go.").step(reply="One.")
    send(api, script.spans)
    assert len(rows(api, "growing")) == 1
    send(api, script.says("More.").step(reply="Two.").spans[1:])

    assert [row["reply"]["text"] for row in rows(api, "growing")] == ["One.", "Two."]


@pytest.mark.parametrize("capture", sorted(CAPTURES.iterdir()), ids=lambda path: path.name)
def test_each_librarys_spans_read_as_the_conversation(api, capture):
    known = {run["id"] for run in api.get("runs")["runs"]}
    for path in capture.glob("0*"):
        api.send(path.read_bytes(), "application/json" if path.suffix == ".json" else "application/x-protobuf")
    [run] = [run for run in api.get("runs")["runs"] if run["id"] not in known]
    first, *_, last = found = rows(api, run["id"])

    assert said(first)[-1][0] == "user"
    assert sum(bool(call["subject"] and call["result"]["text"]) for row in found for call in row["calls"]) == 2
    assert last["reply"]["text"].startswith("It is 18 degrees")


def test_a_bad_run_is_aligned_with_the_median_good_run(api):
    compared = api.get("runs/bad/comparison")
    lines = [[row and row["step"] for row in (pair["left"], pair["right"])] for pair in compared["pairs"]]

    assert compared["other"]["id"] == "good-1000"
    assert lines == [[1, 1], [2, 2], [3, None], [4, 3], [5, None], [11, 4]]
    assert compared["parting"] == 2
    assert compared["summary"] == "They part at step 3: this run calls `lookup`, where the other calls `pay`."
    assert api.get("runs/good-900/comparison", versus="good-1100")["parting"] is None
    assert api.get("runs/team/comparison") is None


def test_show_prints_the_same_transcript(api):
    def show(*arguments):
        return CliRunner().invoke(main, ["show", *arguments], env={"TAILSTOP_URL": api.url}).output

    start = show("session", "--page", "1")
    assert all(text in start for text in ("Turn 2 of 2", "user: Then fix it.", "Read cart.py limit=20", "Page 1 of 2"))
    assert "7 steps that only repeat" in show("session")
    assert "Read cart.py" in show("session", "--offset", "0")
    assert "the very end" in show("session", "--step", "2")
    assert "has 80 steps" in show("session", "--step", "81")
    assert "part_a26.py" in show("session", "--search", "changed 26")
    assert "\n    prices  (2 steps" in show("team")
    assert show("blind").count("capture_content") == 1
    assert "They part at step 3" in show("bad", "--versus", "usual")
