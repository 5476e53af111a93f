import pytest

from tests.support.pipeline import Pipeline


@pytest.fixture
def databases(clickhouse, postgres):
    """The variables of an empty fleet."""
    return {"TAILSTOP_STORE": clickhouse.new_database(), "TAILSTOP_LEDGER": postgres.new_database()}


@pytest.fixture
def join(databases, home, monkeypatch):
    """Each call starts another collector of the fleet, in this process."""
    members = []

    def start(config=""):
        folder = home.parent / f"collector-{len(members)}"
        folder.mkdir()
        with monkeypatch.context() as patch:
            for name, value in databases.items():
                patch.setenv(name, value)
            members.append(Pipeline(folder, config))
        return members[-1]

    yield start
    for member in members:
        member.close()
