import pytest

from tailstop.sdk.tools import marked_by_name
from tests.ledger.conftest import world
from tests.sdk.conftest import ask, client, guarded, provider, shared_provider

__all__ = ["ask", "client", "guarded", "provider", "shared_provider", "world"]


@pytest.fixture(autouse=True)
def forget_marked_tools():
    """Until it is collected, one test's `refund` would lend its settings to a framework's `refund` in the next."""
    yield
    marked_by_name.clear()


@pytest.fixture
def paid():
    return []
