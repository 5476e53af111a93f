"""A webhook receiver that stops the process of a killed run.

    ONCALL_SECRET=whsec_... python examples/stop_receiver.py --port 9000

Run it on the agents' machine, as the user that they run as. It is for agents that only send traces, where no guard can
refuse the next call. Their OpenTelemetry resource needs `host.name` and `process.pid`.
"""

import argparse
import os
import socket
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
from standardwebhooks import Webhook, WebhookVerificationError

GRACE_SECONDS = 5
MOST_BYTES = 1_000_000


def process_to_stop(event):
    data = event["data"]
    if event["type"] != "run.killed" or data["drill"] or data["enforced"]:
        return None  # a guard has stopped the run already, and its process may be serving others
    resource = data["resource"]
    if resource.get("host.name") != socket.gethostname() or int(resource.get("process.pid", 0)) <= 1:
        return None
    process = psutil.Process(int(resource["process.pid"]))
    # A delivery can come late or twice, and by then the number may belong to a newer process.
    return process if process.create_time() <= datetime.fromisoformat(event["timestamp"]).timestamp() else None


def stop(event):
    try:
        if process := process_to_stop(event):
            print(f"stopping process {process.pid}: {event['data']['reason']!r}", flush=True)
            process.terminate()
            if psutil.wait_procs([process], timeout=GRACE_SECONDS)[1]:
                process.kill()
    except psutil.NoSuchProcess:
        pass


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self):
        try:
            body = self.rfile.read(min(abs(int(self.headers.get("Content-Length", 0))), MOST_BYTES))
            event = self.server.webhook.verify(body, dict(self.headers))
        except (WebhookVerificationError, ValueError):
            self.send_error(401)
            return
        threading.Thread(target=stop, args=(event,)).start()
        self.send_response(204)
        self.end_headers()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=9000)
    options = parser.parse_args()
    if not os.environ.get("ONCALL_SECRET"):
        parser.error("set ONCALL_SECRET to the webhook's secret; `tailstop webhooks secret` makes one")
    with ThreadingHTTPServer((options.host, options.port), Handler) as server:
        server.webhook = Webhook(os.environ["ONCALL_SECRET"])
        print(f"listening on http://{options.host}:{server.server_port}", flush=True)
        server.serve_forever()
