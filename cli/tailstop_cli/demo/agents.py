"""Agents as anyone would write them, on the `openai` SDK, against the scripted provider."""

import itertools
import threading
import time
from collections.abc import Iterator
from random import Random
from typing import Any

import click
from openai import OpenAI

import tailstop
from tailstop.core.format import run_page
from tailstop.testing import ScriptedModel, ScriptedReply
from tailstop_cli.demo.jobs import INSTRUCTIONS, RUNAWAYS, SOUND, DemoJob, ScriptedStep


class Agents:
    def __init__(self, page_url: str | None) -> None:
        self.page_url = page_url
        self.moves: dict[str, ScriptedStep | None] = {}  # by conversation: what the scripted model says next
        self.provider = ScriptedModel(self._reply).__enter__()
        self.client = OpenAI(base_url=self.provider.base_url, api_key="demo")
        self.numbers = itertools.count(1)

    def work(self) -> None:
        """One of each runaway at once, and from then on mostly sound jobs."""
        tailstop.init()
        random = Random(1)
        for job in RUNAWAYS + SOUND:
            self._start(job, pause=0.1)
        for turn in itertools.count(1):
            time.sleep(1.5)
            self._start(random.choice(SOUND if turn % 15 else RUNAWAYS), pause=0.8)

    def _start(self, job: DemoJob, pause: float) -> None:
        threading.Thread(target=self._run, args=(job, next(self.numbers), pause), daemon=True).start()

    def _run(self, job: DemoJob, number: int, pause: float) -> None:
        run_id = f"{job.task}-{number}"
        try:
            with tailstop.run(job.task, id=run_id, session=f"ticket-{number // 2}", labels={"release": "v2"}) as run:
                self._converse(job, Random(number), pause)
                run.outcome("success")
        except tailstop.RunKilled as kill:
            link = f"\n  {run_page(self.page_url, run_id)}" if self.page_url else ""
            click.echo(f"{click.style('Killed', fg='red', bold=True)} {run_id} ({kill.rule}): {kill.reason}{link}")

    def _converse(self, job: DemoJob, random: Random, pause: float) -> None:
        messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": job.task}]
        moves: Iterator[ScriptedStep] = job.script(random)
        move: ScriptedStep | None = next(moves)
        while move:
            with tailstop.agent(name := move.agent):
                while move and move.agent == name:
                    self._step(job, messages, move, pause)
                    move = next(moves, None)
                for _ in range(job.spawns):
                    self._converse(job, random, pause)
                if not move:
                    self._step(job, messages, None, pause)

    def _step(self, job: DemoJob, messages: list[Any], move: ScriptedStep | None, pause: float) -> None:
        time.sleep(pause)
        self.moves[conversation := str(id(messages))] = move
        reply = self.client.chat.completions.create(model=job.model, messages=messages, user=conversation)
        message = reply.choices[0].message
        messages.append(message.to_dict())
        if move and message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": move.result})

    def _reply(self, request: dict[str, Any]) -> ScriptedReply:
        move = self.moves.pop(request["user"])
        return ScriptedReply(tool=move.tool, arguments=move.arguments) if move else ScriptedReply("The job is done.")
