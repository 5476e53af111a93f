from contextlib import closing

import pytest

from tests.ledger.world import World


@pytest.fixture(params=["sqlite", "remote", "postgres", "pooler"])
def world(request, home):
    """Every ledger keeps one contract."""
    address = None
    if request.param in ("postgres", "pooler"):
        server = request.getfixturevalue("postgres")
        server.execute("DROP SCHEMA IF EXISTS tailstop CASCADE")
        address = server.url()
        if request.param == "pooler":
            address = address.replace(str(server.port), str(request.getfixturevalue("pooler_port")))
    with closing(World(home, address, remote=request.param == "remote")) as made:
        yield made


@pytest.fixture
def local(home):
    """For what does not depend on the kind of ledger."""
    with closing(World(home)) as made:
        yield made


@pytest.fixture
def remote(home):
    with closing(World(home, remote=True)) as made:
        yield made
