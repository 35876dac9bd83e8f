"""`status`, `why`, `dead-letters` and `move-store`."""

import sqlite3
import subprocess
import sys
import time

import pytest

from gateway.model.message import Purpose
from gateway.model.reasons import Dead, Refusal, Wait
from gateway.model.states import State
from gateway.nostr import nip19
from gateway.store import backlog, leases, moving, outbox, probe, roster, spending
from gateway.store.engine import MOVED_FILE, SQLITE_FILE, open_engine
from gateway.store.errors import StoreError
from gateway.store.locks import AgentLock
from tests.store.bench import Bench, entry, post
from tests.store.sample import add_turn, everything, populate
from tests.support.people import AGENT
from tests.support.postgres import on_postgres

HOSTILE = "[bold]x[/bold] \x1b[2J\nId  forged"


def test_status_shows_each_agent_and_believes_a_report_only_while_it_is_served(cli, store, tmp_path):
    store.add(entry())
    store.answer()
    store(outbox.postpone, store.due()[0], seconds=5, error="rate limited")
    store.add(entry())
    store.now += 300
    store(backlog.set_wait, Wait.USAGE_LIMIT, 4102444800)
    store.now = time.time()
    store(spending.add, spending.Spent(3, 1200, 0.5))
    store(
        roster.change, report={"ready": True, "warnings": [HOSTILE], "workers": 2, "budgets": {"turns": 10}}
    )
    Bench(store.engine, "bob")(roster.change, stopped="shutdown")
    store.direct(roster.set_broken, "replica", {"eve": "its key is missing"})
    lock = AgentLock(tmp_path, store.pubkey)
    assert lock.acquire()
    store.direct(leases.renew, "replica", [store.agent])
    lease = store.direct(leases.acquire, "replica", store.agent, by_force=False)

    (ada, bob), text = cli("status", "--json")["agents"], cli("status")

    assert (ada["served"], ada["status"], ada["workers"], bob["status"]) == (True, "waiting", 2, "stopped")
    assert (ada["states"]["queued"], round(ada["oldest_wait_seconds"]), ada["unsent"]) == (1, 300, 1)
    for words in ("5 min", "rate limited", "until 2100-01-01", "3 of 10 turns", "eve: broken: ", "[bold]x"):
        assert words in text
    assert "\x1b" not in text
    lock.release()
    store.direct(leases.release, lease)
    ada = cli("status", "--json")["agents"][0]
    assert (ada["status"], ada["ready"], ada["workers"], ada["warnings"]) == ("not running", False, 0, [])


def test_why_tells_the_story_for_every_spelling_of_an_id_and_for_its_reply(cli, store):
    id = store.add(entry()).event.id
    store.now += 1
    (reply,) = store.answer().parts
    waiting = cli("why", id, "--json")
    assert (waiting["delivery"], "No process serves" in waiting["next"]) == ("pending", True)
    store.send_all()
    raw = bytes.fromhex(id)

    told = cli("why", id, "--json")

    assert (told["state"], told["reason"], told["reply_ids"]) == ("done", "answered", [reply.id])
    assert [step["step"] for step in told["story"]] == ["seen", "queued", "running", "done", "reply sent"]
    for spelling in (
        id[:6].upper(),
        nip19.encode("note", raw),
        nip19.encode("nevent", b"\0 " + raw),
        reply.id,
    ):
        assert cli("why", spelling, "--json") == told
    assert "The agent answered it. The reply is on the relay." in cli("why", id)


def test_why_covers_each_agent_and_a_notice(cli, store):
    bob, id = Bench(store.engine, "bob"), "ab" * 32
    store.add(entry(id=id, state=State.REFUSED, reason=Refusal.NO_RULE), entry(id="ac" * 32))
    bob.add(entry(id=id))
    bob.fail()
    store(outbox.add, notice := post(purpose=Purpose.NOTICE))

    told = cli("why", id, "--json")

    assert (told["agent"], told["reason"], told["others"][0]["reason"]) == ("bob", "auth", "no_rule")
    assert f"dead-letters replay {told['dead_letter']}" in told["next"]
    for name in ("ada", store.pubkey, nip19.encode("npub", bytes.fromhex(store.pubkey))):
        assert cli("why", id, "--agent", name, "--json")["state"] == "refused"
    assert "pending: notice" in cli("why", notice.parts[0].id)
    assert "ac" * 32 in cli("why", "a", code=2)
    assert "ada, bob" in cli("why", id, "--agent", "eve", code=2)
    assert cli("why", "f" * 64, "--json", code=1)["reason"] == "never_seen"
    assert "did not mention the agent" in cli.errors


@pytest.mark.parametrize("text", ["", "%", "note1qqqq", "f" * 65, AGENT.nsec, "\udcff"])
def test_what_is_no_id_is_refused_without_being_repeated(cli, text):
    said = cli("why", text, code=2)

    assert "not an" in said
    assert not text or text not in said


def test_dead_letters_are_listed_and_shown_as_text(cli, store):
    id = store.add(entry(HOSTILE)).event.id
    store.fail(error=HOSTILE)

    (letter,) = cli("dead-letters", "list", "--json")
    text = cli("dead-letters", "show", letter["id"][:8]) + cli("dead-letters", "list")

    assert letter.keys() >= {"id", "agent", "reason", "event_ids", "channel", "attempts", "error", "at"}
    assert (letter["agent"], letter["reason"], letter["event_ids"]) == ("ada", "auth", [id])
    assert "  | [bold]x[/bold] \\x1b[2J\n  | Id  forged" in text
    assert "\x1b" not in text
    assert cli("dead-letters", "show", id, "--json")["messages"][0]["text"] == HOSTILE
    assert cli("dead-letters", "list", "--reason", "model", "--json") == []


def test_replay_and_drop_change_just_what_is_named_or_else_nothing(cli, store):
    bob, ids = Bench(store.engine, "bob"), ["ab" * 32, "cd" * 32]
    for each in (store, bob):
        for id, reason in zip(ids, (Dead.AUTH, Dead.TIMEOUT), strict=True):
            each.add(entry(id=id))
            each.fail(reason=reason)

    assert "nothing was changed" in cli("dead-letters", "drop", ids[0], "f" * 64, "--agent", "ada", code=1)
    assert "2 dead letters match" in cli("dead-letters", "drop", ids[0], code=2)
    cli("dead-letters", "drop", code=2)
    cli("dead-letters", "drop", ids[0], "--all", code=2)
    assert len(cli("dead-letters", "list", "--json")) == 4

    said = cli("dead-letters", "replay", "--all", "--reason", "auth", "--agent", "ada")
    (dropped,) = cli("dead-letters", "drop", ids[1], ids[1][:20], "--agent", "bob", "--json")

    assert "Replayed 1 dead letter with 1 message.\nwarning: agent ada is not running" in said
    assert dropped["event_ids"] == [ids[1]]
    assert [row.state for row in store.rows() + bob.rows()] == ["queued", "dead", "dead", "cancelled"]
    assert store.direct(roster.news, [store.agent, bob.agent])[0] == [store.agent]


def test_with_no_store_nothing_is_created(cli, tmp_path, database_url):
    where = ("--database-url", database_url) if database_url else ()

    assert cli("dead-letters", "list", "--json", *where) == []
    assert "no store" in cli.errors
    for command in (("status",), ("why", "ab"), ("dead-letters", "replay", "--all")):
        assert "no store" in cli(*command, *where, code=1)
    assert list(tmp_path.iterdir()) == []


def test_a_store_that_is_locked_newer_or_damaged_is_explained(cli, tmp_path, monkeypatch):
    populate(open_engine(tmp_path, None)).engine.dispose()
    other = sqlite3.connect(tmp_path / SQLITE_FILE, isolation_level=None)
    connect = sqlite3.dbapi2.connect
    monkeypatch.setattr(sqlite3.dbapi2, "connect", lambda *a, **k: connect(*a, **k | {"timeout": 0.01}))

    other.execute("BEGIN IMMEDIATE")
    assert len(cli("dead-letters", "list", "--json")) == 1
    assert "database is locked" in cli("dead-letters", "drop", "--all", code=1)
    other.executescript("UPDATE alembic_version SET version_num = '9999'")
    other.close()
    assert "newer release" in cli("dead-letters", "list", code=1)
    (tmp_path / SQLITE_FILE).write_text("not a store" * 1000)
    assert "not a database" in cli("status", code=1)


def test_status_and_why_import_nothing_heavy(cli, tmp_path):
    store = populate(open_engine(tmp_path, None))
    script = (
        "import contextlib, sys; from gateway.cli.main import main\n"
        "for arguments in (['status'], ['why', sys.argv[1]]):\n"
        "    with contextlib.suppress(SystemExit): main(arguments)\n"
        "print(*sys.modules)"
    )
    heavy = {
        "aiohttp",
        "alembic",
        "coincurve",
        "msgspec",
        "psycopg",
        "rich.console",
        "structlog",
        "websockets",
    }

    out = subprocess.check_output([sys.executable, "-c", script, store.rows()[0].event_id], text=True)

    assert "done: answered" in out
    assert {*heavy, "sqlalchemy.dialects.postgresql"} & set(out.split()) == set()
    store.engine.dispose()


@on_postgres
def test_move_store_copies_all_or_nothing_and_only_into_an_empty_store(
    cli,
    tmp_path,
    postgres_url,
    monkeypatch,
):
    old = populate(open_engine(tmp_path, None))
    rows = everything(old.engine) | {"replicas": []}
    old.engine.dispose()
    before = (tmp_path / SQLITE_FILE).read_bytes()
    move, lock = ("move-store", "--database-url", postgres_url), AgentLock(tmp_path, old.pubkey)
    assert "BUZZ_GATEWAY_DATABASE_URL" in cli("move-store", code=2)
    assert lock.acquire()
    assert "running agent ada" in cli(*move, code=1)
    lock.release()
    with monkeypatch.context() as patch:
        read = moving._read
        patch.setattr(moving, "_read", lambda table, old: [] if table.name == "outbox" else read(table, old))
        assert "Only 0 of the 2 rows" in cli(*move, code=1)

    open_engine(tmp_path, None).dispose()

    counts = cli(*move, "--json")

    assert counts == {name: len(each) for name, each in rows.items() if name != "replicas"}
    assert 0 not in counts.values()
    engine = open_engine(tmp_path, postgres_url)
    assert (everything(engine), (tmp_path / SQLITE_FILE).read_bytes()) == (rows, before)
    bob = Bench(engine, "bob")
    bob.add(entry())
    bob.answer()
    assert (bob.agent, bob.rows()[0].seq, bob.due()[0].seq) == (2, 9, 3)
    assert "already has rows" in cli(*move, code=1)
    engine.dispose()


@on_postgres
def test_a_store_that_was_moved_can_be_read_but_not_run_or_changed(cli, tmp_path, postgres_url):
    populate(open_engine(tmp_path, None)).engine.dispose()
    (tmp_path / MOVED_FILE).write_text("another database")
    assert "moved to another database" in cli("move-store", "--database-url", postgres_url, code=1)
    (tmp_path / MOVED_FILE).unlink()

    cli("move-store", "--database-url", postgres_url)

    for use in (open_engine, probe.examine):
        with pytest.raises(
            StoreError, match=r"was moved to .* on .*DATABASE_URL.*delete .*gateway\.db\.moved"
        ):
            use(tmp_path, None)
    for command in (("migrate",), ("dead-letters", "replay", "--all")):
        assert "was moved to" in cli(*command, code=1)
    assert "warning: this store was moved to" in cli("status")
    assert "moved" not in cli("status", "--database-url", postgres_url).replace(tmp_path.name, "")


def test_check_asks_libpq_about_the_database_url_and_shows_no_password(cli):
    def check(url, code):
        return cli("check", "--private-key", AGENT.nsec, "--database-url", url, code=code)

    for url in ("postgresql://u:hunter2@a:1,b:2/x", "host=db password='hunter2 hunter2'"):
        assert "hunter2" not in check(url, 0)
    assert 'parameter: "sslmod"' in check("postgresql://db/x?sslmod=require", 2)


def test_pause_resume_and_cancel_act_on_the_agents_that_are_named(cli, store):
    bob = Bench(store.engine, "bob")
    store.add(entry())
    bob.add(entry())

    def paused():
        return [agent["paused"] for agent in cli("status", "--json")["agents"]]

    for command in ("pause", "resume", "cancel"):
        assert "either --agent NAME or --all" in cli(command, code=2)
    assert "Paused 2 agents.\nwarning: agent ada is not running" in cli("pause", "--all")
    assert cli("resume", "--agent", "bob", "--json")[0]["agent"] == "bob"
    assert paused() == [True, False]
    assert "no turn f00d" in cli("cancel", "--turn", "f00d", code=1)
    assert "not an id" in cli("cancel", "--turn", "\udcff", code=2)
    add_turn(bob, "f00d" * 4, outcome=None)
    (cancelled,) = cli("cancel", "--turn", "F00D", "--json")
    assert (cancelled["agent"], cancelled["turns"]) == ("bob", ["f00d" * 4])
    assert "Cancelled 0 running turns and 1 message." in cli("cancel", "--agent", "ada")
    assert [row.state for row in store.rows() + bob.rows()] == ["cancelled", "queued"]
