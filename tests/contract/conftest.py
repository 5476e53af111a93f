import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import tailstop
from tests.contract.agents import script
from tests.support.collector import Collector
from tests.support.gateway import Books, Gateway
from tests.support.mcp_client import connected, guarded_stdio
from tests.support.provider import Provider
from tests.support.receiver import SECRET, Receiver

LIMITS = """
prices:
  - {tool: lookup, per_call: 0.10}
budgets:
  - {name: thirty-cents, task: capped, max_usd: 0.305}
  - {name: one-second, task: hurried, max_seconds: 1}
  - {name: only-a-warning, task: watched, max_usd: 0.15, then: alert}
  - {name: everything, per: all, max_usd: 1000, then: alert}
rules:
  - {name: too-dear, task: ruled, when: "cost_usd > 0.15", then: kill}
"""


@pytest.fixture(scope="package")
def started(tmp_path_factory):
    home = tmp_path_factory.mktemp("contract")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("TAILSTOP_HOME", str(home))
        patch.setenv("ONCALL_SECRET", SECRET)
        receiver = stack.enter_context(Receiver())
        threading.Thread(target=receiver.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(receiver.shutdown)
        provider = stack.enter_context(Provider())
        gateway = stack.enter_context(Gateway(home, provider.config + receiver.config + LIMITS))
        collector = stack.enter_context(Collector(home))
        far = Gateway(tmp_path_factory.mktemp("far"), provider.config, env={"TAILSTOP_URL": collector.url})
        yield SimpleNamespace(
            provider=provider,
            receiver=receiver,
            gateway=gateway,
            far_gateway=stack.enter_context(far),
            collector=collector,
            shop=stack.enter_context(connected(guarded_stdio(home))),
            books=stack.enter_context(Books(home)),
            notes=home / "notes",
        )


@pytest.fixture
def site(started):
    """One home with a collector, a gateway and a guarded MCP server, and a gateway that uses its ledger over HTTP."""
    started.provider.reset(script)
    yield started
    tailstop.shutdown()
