"""The commands on a store that the first release wrote, and that it may still be serving."""

import pytest

from gateway.cli.setup.checks import check_store
from gateway.config.load import load_service
from gateway.config.sources import Sources
from gateway.store.engine import REVISIONS, open_engine, reading, revision_of
from tests.store.sample import everything, restore, tables_of


@pytest.fixture
def old(cli, tmp_path, database_url, monkeypatch):
    if database_url:
        monkeypatch.setenv("BUZZ_GATEWAY_DATABASE_URL", database_url)
    restore("0001", tmp_path, database_url)
    engine = open_engine(tmp_path, database_url, create=False)
    yield engine
    engine.dispose()


def format_of(engine):
    with reading(engine) as connection:
        return revision_of(connection)


@pytest.mark.parametrize(("action", "state"), [("replay", "queued"), ("drop", "cancelled")])
def test_every_released_command_works_on_the_store_as_it_is(cli, old, action, state):
    rows = everything(old, tables_of(old))

    assert cli("status", "--json")["agents"][0]["states"]["dead"] == 1
    assert "has dead letters" in cli("status")
    for message in rows["inbox"]:
        assert cli("why", message.event_id, "--json")["state"] == message.state
        assert message.author in cli("why", message.event_id)
    for post in rows["outbox"]:
        assert cli("why", post.event_id, "--json")["reply_ids"] == [post.event_id]
    (letter,) = cli("dead-letters", "list", "--json")
    assert "| dead" in cli("dead-letters", "show", letter["id"])
    cli("dead-letters", action, "--all")
    assert "is writable. It is in format 0001" in check_store(load_service(Sources())).text

    assert cli("why", letter["event_ids"][0], "--json")["state"] == state
    assert format_of(old) == "0001"


def test_only_migrate_upgrades_it_and_the_new_commands_ask_for_that(cli, old, database_url):
    for command in ("history", "usage"):
        assert "buzz-gateway migrate" in cli(command, code=1)
    assert format_of(old) == "0001"

    said = cli("migrate")

    assert f"from format 0001 to {REVISIONS[-1]}" in said
    assert ("gateway.db.0001.bak" in said) == (not database_url)
    assert "already in format" in cli("migrate")
    assert cli("history", "--json") == cli("usage", "--json") == []
