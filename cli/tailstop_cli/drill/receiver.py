"""A webhook for a set-up that has none yet, so that signing and delivery are tried all the same."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from standardwebhooks import Webhook, WebhookVerificationError

from tailstop.config.file import ConfigFile, merged
from tailstop.webhooks import new_secret

SECRET_VARIABLE = "TAILSTOP_DRILL_SECRET"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            marked = Webhook(os.environ[SECRET_VARIABLE]).verify(body, dict(self.headers))["data"]["drill"]
        except WebhookVerificationError:
            marked = False
        self.send_response(204 if marked else 400)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def own_receiver(config_file: ConfigFile) -> Iterator[None]:
    """Inside, this process and its children read a copy of the file that names the receiver."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as server, tempfile.TemporaryDirectory() as folder:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        webhook = {"name": "the drill's own receiver", "url": url, "secret_env": SECRET_VARIABLE}
        copy = Path(folder, "tailstop.yaml")
        copy.write_text(merged(config_file.read()[0], "webhooks", [webhook]), encoding="utf-8")
        os.environ.update({"TAILSTOP_CONFIG": str(copy), SECRET_VARIABLE: new_secret()})
        try:
            yield
        finally:
            server.shutdown()
