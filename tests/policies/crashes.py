"""Kills an example before each of its lasting effects in turn, resumes it, and prints what came of each trial.

Between two effects a kill leaves the same things behind wherever it falls, so these are all the points that differ.
Every process is forked from this one, which has done the imports. It also plays the person who approves.
"""

import gc
import importlib
import itertools
import json
import os
import signal
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path

import openai

import tailstop
from tailstop.ledger import Approvals, Decide, GetRuns, Ledger, open_ledger

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "support_agent"))
shop = importlib.import_module("shop")


def load(name):
    """The example, its client, and what has a lasting effect in it."""
    example, effects = importlib.import_module(name), [(Ledger, "do"), (shop, "pay")]
    fresh = openai.DefaultHttpxClient(headers={"Connection": "close"})  # no process inherits another's connection
    if name == "plain_loop":
        return example, openai.OpenAI(http_client=fresh), effects
    effects += [(example.SqliteSaver, "put"), (example.SqliteSaver, "put_writes")]
    return example, example.ChatOpenAI(model=shop.MODEL, http_client=fresh), effects


def die_before(point, effects):
    numbers = itertools.count()

    def counted(effect):
        def call(*args, **kwargs):
            if not getattr(args[-1], "reads_only", False) and next(numbers) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            return effect(*args, **kwargs)

        return call

    for owner, name in effects:
        setattr(owner, name, counted(getattr(owner, name)))


def payments():
    return [json.loads(line) for line in shop.BANK.read_text().splitlines()] if shop.BANK.exists() else []


def attempt(work, ledger, asked):
    """Whether the process was killed."""
    if (pid := os.fork()) == 0:
        try:
            Path("answer").write_text(work())
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        for approval in ledger.do(Approvals(status="pending")):
            asked.append({"cause": approval.cause, "arguments": approval.arguments, "paid": len(payments())})
            ledger.do(Decide(approval.id, not payments(), "a person"))
        time.sleep(0.01)
    status = os.waitstatus_to_exitcode(ended[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def trial(folder, point, example, client, effects):
    def doomed():
        die_before(point, effects)
        return example.handle("ticket", client)

    move_to(folder)
    asked = []
    with closing(open_ledger()) as ledger:
        killed = attempt(doomed, ledger, asked)
        attempt(lambda: example.handle("ticket", client), ledger, asked)
        steps = ledger.do(GetRuns(["ticket"]))["ticket"].spent.steps
    answer = Path("answer").read_text()
    return {"killed": killed, "asked": asked, "payments": payments(), "answer": answer, "steps": steps}


def move_to(folder):
    folder.mkdir()
    os.chdir(folder)
    os.environ["TAILSTOP_HOME"] = str(folder)


def main(name):
    root, (example, client, effects) = Path.cwd(), load(name)
    move_to(root / "warm")
    Path("tailstop.yaml").write_text("policies: [{dry_run: true}]")
    example.handle("warm", client)
    tailstop.shutdown()
    gc.freeze()  # or each child would copy the whole heap in its first collection
    for point in itertools.count():
        outcome = trial(root / str(point), point, example, client, effects)
        print(json.dumps(outcome))
        sys.stdout.flush()
        if not outcome["killed"]:
            return


if __name__ == "__main__":
    main(*sys.argv[1:])
