"""A home and a configuration for one test, whose webhooks go nowhere else."""

import json
from pathlib import Path

import msgspec

from tailstop.core.webhooks import Webhook
from tailstop.sdk.runtime import started
from tailstop.testing.model import Json, LoopbackServer
from tailstop.testing.rules import read_config

WEBHOOK_SECONDS = 5


class Sandbox(LoopbackServer):
    def __init__(self, home: Path) -> None:
        super().__init__(self._receive)
        self.home, self._file = home, home / "tailstop.yaml"
        self.environment = {"TAILSTOP_HOME": str(home), "TAILSTOP_CONFIG": str(self._file)}
        self._received: list[Json] = []
        self.configure("")

    def configure(self, config: str | Path) -> None:
        """Puts YAML text, or a file, in force. Its webhooks are sent here, and its snapshots stay in the home."""
        given = read_config(config)
        given.snapshots = None
        given.webhooks = [
            Webhook(name=hook.name, url=f"{self.url}/{index}", events=hook.events)
            for index, hook in enumerate(given.webhooks or [Webhook(name="test", url=self.url)])
        ]
        settings = msgspec.to_builtins(given)
        for budget in settings.get("budgets", ()):
            budget.setdefault("per", "run")  # the file must spell it out beside `every`
        self._file.write_text(json.dumps(settings))

    @property
    def webhooks(self) -> list[Json]:
        """The bodies of the webhooks so far. It waits for those that are on their way."""
        if parts := started():
            parts.ledger.flush(WEBHOOK_SECONDS)
        return list(self._received)

    def _receive(self, path: str, body: bytes) -> tuple[int, str, bytes]:
        self._received.append(json.loads(body))
        return 200, "text/plain", b""
