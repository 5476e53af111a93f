"""The collector as a process."""

import gc
import logging
import os
import signal
import sys
from contextlib import ExitStack

import msgspec
import psutil
import uvicorn

from tailstop.access import Access, listen
from tailstop.errors import log
from tailstop.home import Address, address_file, local_url, private_folder
from tailstop.ledger import FindToken
from tailstop.webhooks import unset_variable
from tailstop_collector.api.app import build_app
from tailstop_collector.collector import Collector

DRAIN_SECONDS = 15
# Longer than any exporter's pause between batches, so that we seldom close a connection as it is reused.
KEEP_ALIVE_SECONDS = 75


def serve(host: str, port: int, grpc_port: int, gateway_url: str | None, dashboard_url: str | None) -> None:
    """Returns after SIGTERM or Ctrl-C, once the requests in hand are stored."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    access = Access(host)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn drains first, and then raises the signal again
        signal.signal(number, lambda *_: sys.exit(0))
    with ExitStack() as stack:
        private_folder()
        address = Address(
            local_url(host, port), os.getpid(), gateway_url, dashboard_url, psutil.Process().create_time()
        )
        collector = Collector(address)
        stack.callback(collector.close)
        access.find = lambda digest: collector.ledger.backend.apply(FindToken(digest))
        for webhook in collector.config_file.current().webhooks:
            if variable := unset_variable(webhook):
                log.warning('%s is not set, so this collector cannot send the webhook "%s"', variable, webhook.name)
        listener = stack.enter_context(listen(host, port, "--port"))
        if grpc_port:
            from tailstop_collector.api import otlp_grpc

            target = f"[{host}]:{grpc_port}" if ":" in host else f"{host}:{grpc_port}"
            server = otlp_grpc.serve(collector.ingest, target, access.caller)
            stack.callback(lambda: server.stop(DRAIN_SECONDS).wait())
        address_file().write_bytes(msgspec.json.encode(address))
        stack.callback(address_file().unlink, missing_ok=True)
        settings = uvicorn.Config(
            build_app(collector, access),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        _tune_interpreter()
        uvicorn.Server(settings).run([listener])


def _tune_interpreter() -> None:
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)  # ingest makes many objects and few cycles
    sys.setswitchinterval(0.001)  # under load, each return from DuckDB waits this long for the interpreter
