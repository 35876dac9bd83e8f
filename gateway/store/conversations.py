"""What outlives a turn: sessions to resume, their background work, and threads to follow.

A session's `key` comes from `Trust.session_key`, and is kept in the column `conversation`.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, Insert, bindparam, delete, insert, select, update

from gateway.model.changes import SessionForgotten
from gateway.model.plan import Owed, SavedSession
from gateway.model.states import Trust
from gateway.store.prepared import Prepared
from gateway.store.schema import background, chosen_models, sessions, threads
from gateway.store.transaction import AGENT, NOW, Tx, upsert


def _save_session(connection: Connection) -> Insert:
    values = {**{name: bindparam(name) for name in SavedSession._fields}, "used_at": NOW}
    row = upsert(connection, sessions).values(agent=AGENT, conversation=bindparam("conversation"), **values)
    return row.on_conflict_do_update(index_elements=["agent", "conversation"], set_=values)


_this_session = (sessions.c.agent == AGENT, sessions.c.conversation == bindparam("name"))
_SAVE_SESSION = Prepared(_save_session)
_UPDATE_SESSION = Prepared(
    update(sessions)
    .where(*_this_session)
    .values({**{name: bindparam(f"new_{name}") for name in SavedSession._fields}, "used_at": NOW})
)
_SAVED_SESSION = Prepared(select(*(sessions.c[name] for name in SavedSession._fields)).where(*_this_session))


def saved_session(tx: Tx, key: str) -> SavedSession | None:
    return next((SavedSession(*row) for row in _SAVED_SESSION.run(tx, name=key)), None)


def save_session(tx: Tx, key: str, session: SavedSession) -> None:
    _SAVE_SESSION.run(tx, conversation=key, **session._asdict())


def update_session(tx: Tx, key: str, session: SavedSession) -> None:
    """Unlike `save_session`, this brings back none that was forgotten while its turn ran."""
    _UPDATE_SESSION.run(tx, name=key, **{f"new_{name}": value for name, value in session._asdict().items()})


def save_session_cost(tx: Tx, key: str, session: SavedSession) -> None:
    """Unlike `save_session`, this brings back no session that has been forgotten or replaced."""
    is_same = sessions.c.session_id == session.session_id
    tx.execute(update(sessions).where(*_this_session, is_same).values(usd=session.usd), name=key)


def forget_session(tx: Tx, key: str) -> None:
    tx.execute(delete(sessions).where(*_this_session), name=key)
    tx.announce(SessionForgotten(key))


def forget_sessions(tx: Tx, conversation: str) -> None:
    for key in _keys_of(conversation):
        forget_session(tx, key)


class ChosenModel(NamedTuple):
    model: str
    at: float


_its_choice = (chosen_models.c.agent == AGENT, chosen_models.c.conversation == bindparam("name"))
_CHOSEN_MODEL = Prepared(select(chosen_models.c.model, chosen_models.c.at).where(*_its_choice))


def chosen_model(tx: Tx, conversation: str) -> ChosenModel | None:
    return next((ChosenModel(*row) for row in _CHOSEN_MODEL.run(tx, name=conversation)), None)


def choose_model(tx: Tx, conversation: str, model: str | None) -> None:
    if model:
        tx.put(chosen_models, {"conversation": conversation, "model": model, "at": tx.now})
    else:
        tx.execute(delete(chosen_models).where(*_its_choice), name=conversation)


class Followed(NamedTuple):
    since: int
    """Replies from before this are not the agent's to answer."""
    spoke_at: float


def follow_thread(tx: Tx, root: str, *, since: float = math.inf) -> None:
    tx.put(threads, {"root": root, "since": int(min(since, tx.now)), "used_at": tx.now}, updating=["used_at"])


def unfollow_thread(tx: Tx, root: str) -> None:
    tx.execute(delete(threads).where(threads.c.agent == AGENT, threads.c.root == root))


def followed(tx: Tx, roots: Collection[str]) -> dict[str, Followed]:
    query = select(threads).where(threads.c.agent == AGENT, threads.c.root.in_(roots))
    return {row.root: Followed(row.since, row.used_at) for row in tx.execute(query)}


def save_background(tx: Tx, key: str, owed: Sequence[Owed]) -> None:
    tx.execute(delete(background).where(background.c.agent == AGENT, background.c.conversation == key))
    if owed:
        row = {"agent": tx.agent, "conversation": key, "owed": msgspec.to_builtins(owed)}
        tx.connection.execute(insert(background).values(row))


def take_background(tx: Tx, key: str | None = None) -> list[Owed]:
    """Remove and return the work of one session, or of all."""
    statement = delete(background).where(background.c.agent == AGENT).returning(background.c.owed)
    rows = tx.execute(statement if key is None else statement.where(background.c.conversation == key))
    return [owed for row in rows.scalars() for owed in msgspec.convert(row, list[Owed])]


def has_background(tx: Tx, conversation: str) -> bool:
    its_row = (background.c.agent == AGENT, background.c.conversation.in_(_keys_of(conversation)))
    return tx.execute(select(background.c.agent).where(*its_row)).first() is not None


def _keys_of(conversation: str) -> list[str]:
    return sorted({trust.session_key(conversation) for trust in Trust})
