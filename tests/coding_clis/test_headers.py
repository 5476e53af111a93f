"""What a model call's headers say of who is there, and who pays."""

import pytest
from multidict import CIMultiDict

from tailstop.gateway.naming import scope_of

CLAUDE = {"User-Agent": "claude-cli/2.1.358 (external, cli)"}


@pytest.mark.parametrize(
    ("headers", "cli", "billing"),
    [
        (CLAUDE, "claude", None),
        (CLAUDE | {"anthropic-beta": "claude-code-20250219,oauth-2025-04-20"}, "claude", "subscription"),
        (CLAUDE | {"X-Tailstop-Run": "job-7"}, "", None),
        ({"User-Agent": "claude-cli/2.1.358 (external, sdk-ts, agent-sdk/0.3.358)"}, "", None),
        ({"originator": "codex_exec", "ChatGPT-Account-Id": "dummy"}, "codex", "subscription"),
        ({"User-Agent": "OpenAI/Python 3.77.0"}, "", None),
    ],
)
def test_a_persons_session_and_a_subscription_are_known(headers, cli, billing):
    scope = scope_of({}, CIMultiDict(headers))
    assert (scope.cli, scope.run.labels.get("billing")) == (cli, billing)
