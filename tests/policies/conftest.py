from tests.ledger.conftest import world
from tests.sdk.conftest import ask, client, guarded, provider, shared_provider

__all__ = ["ask", "client", "guarded", "provider", "shared_provider", "world"]
