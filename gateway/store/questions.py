"""The questions that are open in chat."""

from sqlalchemy import ColumnElement, delete, insert, select, update

from gateway.model.changes import QuestionsChanged
from gateway.model.message import Post
from gateway.model.question import PostedQuestion, QuestionKind
from gateway.nostr.event import Event, decode_event, encode_json
from gateway.store.schema import approvals
from gateway.store.transaction import AGENT, Tx

_mine = approvals.c.agent == AGENT


def add(tx: Tx, post: Post, kind: QuestionKind, turn: str) -> None:
    values = {"post": post.id, "request": encode_json(post.parts[0]), "kind": kind, "turn": turn}
    tx.connection.execute(insert(approvals).values(agent=tx.agent, **values))
    _announce(tx)


def leave(tx: Tx, post: str, *, until: float) -> None:
    """No turn waits for this one any more, but it may still be answered."""
    tx.execute(update(approvals).where(_mine, approvals.c.post == post).values(left_until=until))
    _announce(tx)


def close(tx: Tx, post: str) -> bool:
    """Says whether it was open."""
    return bool(_close(tx, approvals.c.post == post))


def close_awaited(tx: Tx) -> list[Event]:
    """Returns the requests that a turn was waiting for."""
    return _close(tx, approvals.c.left_until.is_(None))


def _close(tx: Tx, which: ColumnElement[bool]) -> list[Event]:
    closed = tx.execute(delete(approvals).where(_mine, which).returning(approvals.c.request)).scalars().all()
    _announce(tx)
    return [decode_event(request) for request in closed]


def _announce(tx: Tx) -> None:
    tx.execute(delete(approvals).where(_mine, approvals.c.left_until < tx.now))
    rows = tx.execute(select(*approvals.c["post", "request", "kind", "left_until"]).where(_mine))
    asked = [
        PostedQuestion(post, decode_event(request), QuestionKind(kind or QuestionKind.PERMISSION), left_until)
        for post, request, kind, left_until in rows
    ]
    tx.announce(QuestionsChanged(asked))
