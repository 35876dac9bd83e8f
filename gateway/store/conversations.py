"""What outlives a turn: sessions to resume, threads to follow and approvals still open."""

from collections.abc import Collection

from sqlalchemy import Connection, Insert, bindparam, delete, insert, select

from gateway.model.changes import SessionForgotten
from gateway.model.plan import SavedSession
from gateway.nostr.event import Event, decode_event, encode_json
from gateway.store.prepared import Prepared
from gateway.store.schema import approvals, sessions, threads
from gateway.store.transaction import AGENT, NOW, Tx, upsert


def _save_session(connection: Connection) -> Insert:
    values = {**{name: bindparam(name) for name in SavedSession._fields}, "used_at": NOW}
    row = upsert(connection, sessions).values(agent=AGENT, conversation=bindparam("conversation"), **values)
    return row.on_conflict_do_update(index_elements=["agent", "conversation"], set_=values)


_this_session = (sessions.c.agent == AGENT, sessions.c.conversation == bindparam("name"))
_SAVE_SESSION = Prepared(_save_session)
_SAVED_SESSION = Prepared(select(*(sessions.c[name] for name in SavedSession._fields)).where(*_this_session))


def saved_session(tx: Tx, conversation: str) -> SavedSession | None:
    return next((SavedSession(*row) for row in _SAVED_SESSION.run(tx, name=conversation)), None)


def save_session(tx: Tx, conversation: str, session: SavedSession) -> None:
    _SAVE_SESSION.run(tx, conversation=conversation, **session._asdict())


def forget_session(tx: Tx, conversation: str) -> None:
    tx.execute(delete(sessions).where(*_this_session), name=conversation)
    tx.announce(SessionForgotten(conversation))


def follow_thread(tx: Tx, root: str) -> None:
    row = upsert(tx.connection, threads).values(agent=tx.agent, root=root, since=int(tx.now), used_at=tx.now)
    tx.connection.execute(
        row.on_conflict_do_update(index_elements=["agent", "root"], set_={"used_at": tx.now})
    )


def followed_since(tx: Tx, roots: Collection[str]) -> dict[str, int]:
    query = select(threads.c.root, threads.c.since).where(threads.c.agent == AGENT, threads.c.root.in_(roots))
    return {row.root: row.since for row in tx.execute(query)}


def open_approval(tx: Tx, post: str, request: Event) -> None:
    tx.connection.execute(insert(approvals).values(agent=tx.agent, post=post, request=encode_json(request)))


def close_approvals(tx: Tx, post: str | None = None) -> list[Event]:
    """Close one, or all. Returns the requests that were still open."""
    statement = delete(approvals).where(approvals.c.agent == AGENT).returning(approvals.c.request)
    closed = tx.execute(statement if post is None else statement.where(approvals.c.post == post))
    return [decode_event(request) for request in closed.scalars()]
