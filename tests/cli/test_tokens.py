import json
import time

import pytest
from click.testing import CliRunner

from tailstop.access import Access, Denied
from tailstop.ledger import FindToken, LedgerUnreachable, open_ledger
from tailstop_cli.main import main


def tokens(*arguments):
    return CliRunner().invoke(main, ["tokens", *arguments])


@pytest.fixture
def access(home):
    ledger, made = open_ledger(), Access("127.0.0.1")
    made.find = lambda digest: ledger.do(FindToken(digest))
    yield made
    ledger.close()


def test_with_no_collector_a_token_is_made_listed_and_revoked(access):
    secret = tokens("add", "ada", "--role=agent", "--label=team=blue", "--task=support-*", "--expires=90d").stdout
    assert access.caller(secret).labels == {"team": "blue"}
    assert "support-*" in tokens("list").stdout
    assert '"ada" already' in tokens("add", "ada", "--role=reader").stderr
    assert tokens("revoke", "ada").stdout == "Revoked ada.\n"
    assert json.loads(tokens("list", "--json").stdout)["tokens"][0]["revoked_at"]
    assert 'no token "bob"' in tokens("revoke", "bob").stderr


def test_a_token_outlasts_an_outage_of_the_ledger_but_not_its_own_time(access):
    def away(digest):
        raise LedgerUnreachable("away")

    lasting, brief, unseen = (
        tokens("add", name, "--role=agent", f"--expires={length}").stdout
        for name, length in (("lasting", "1d"), ("brief", "1.1s"), ("unseen", "1d"))
    )
    assert (access.caller(brief).name, access.caller(lasting).name) == ("brief", "lasting")
    access.find = away
    time.sleep(1.1)
    assert access.caller(lasting).name == "lasting"
    for secret, cause in ((brief, '"brief" expired'), (unseen, "cannot be checked")):
        with pytest.raises(Denied, match=cause):
            access.caller(secret)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["ada", "--role=boss"], "boss"),
        (["a b", "--role=agent"], "a b"),
        (["admin", "--role=admin"], '"admin" is the name of a shared token'),
        (["ada", "--role=agent", "--label=team"], "'team'"),
        (["ada", "--role=agent", "--label=team="], "'team'"),
        (["ada", "--role=agent", "--label=team=a", "--label=team=b"], "team=b"),
        (["ada", "--role=agent", "--label=tailstop.owner=bob"], "tailstop.owner"),
        (["ada", "--role=agent", "--task="], "the task ''"),
        (["ada", "--role=reader", "--label=team=blue"], "reader"),
        (["ada", "--role=agent", "--expires=soon"], "soon"),
        (["ada", "--role=agent", "--expires=0d"], "0d"),
        (["ada", "--role=agent", "--expires=99999999999d"], "99999999999d"),
        (["ada", "--role=agent", "--expires=2001-01-01"], "2001-01-01"),
    ],
)
def test_bad_input_is_named(home, arguments, named):
    result = tokens("add", *arguments)
    assert (result.exit_code > 0, result.stdout) == (True, "")
    assert named in result.stderr
