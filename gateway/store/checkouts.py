"""The threads' checkouts, and the pull requests that were opened from them on Buzz."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import delete, select, update

from gateway.nostr.ids import ChannelId, EventId
from gateway.store.schema import checkouts, pull_requests
from gateway.store.transaction import AGENT, Tx, in_chunks

# Far longer than a checkout stays, since the row also says that a thread has a branch.
_KEEP_SECONDS = 400 * 86400


class StoredCheckout(NamedTuple):
    repository: str
    name: str
    conversation: str
    channel: ChannelId
    branch: str
    holder: str
    may_have_unpushed: bool
    used_at: float


class PullRequest(NamedTuple):
    id: EventId
    address: str
    conversation: str
    channel: ChannelId
    root: EventId | None
    tip: str
    updated_at: float
    read_until: float


_checkouts = select(*(checkouts.c[name] for name in StoredCheckout._fields)).where(checkouts.c.agent == AGENT)
_requests = select(*(pull_requests.c[name] for name in PullRequest._fields)).where(
    pull_requests.c.agent == AGENT
)


def find(tx: Tx, repository: str, names: Sequence[str]) -> list[StoredCheckout]:
    here = _checkouts.where(checkouts.c.repository == repository)
    rows = (row for chunk in in_chunks(names) for row in tx.execute(here.where(checkouts.c.name.in_(chunk))))
    return [StoredCheckout(*row) for row in rows]


def save(tx: Tx, checkout: StoredCheckout) -> None:
    tx.put(checkouts, checkout._asdict())


def note_unpushed(tx: Tx, repository: str, name: str, holder: str, *, has_any: bool) -> None:
    """Does nothing if the thread has moved to another holder."""
    its_row = update(checkouts).filter_by(agent=tx.agent, repository=repository, name=name, holder=holder)
    tx.connection.execute(its_row.values(may_have_unpushed=has_any))


def prune(tx: Tx) -> None:
    old = tx.now - _KEEP_SECONDS
    is_done = (checkouts.c.agent == AGENT, checkouts.c.used_at < old, ~checkouts.c.may_have_unpushed)
    tx.execute(delete(checkouts).where(*is_done))
    tx.execute(delete(pull_requests).where(pull_requests.c.agent == AGENT, pull_requests.c.updated_at < old))


def latest_request(tx: Tx, address: str, conversation: str) -> PullRequest | None:
    query = _requests.filter_by(address=address, conversation=conversation)
    row = tx.execute(query.order_by(pull_requests.c.updated_at.desc()).limit(1)).first()
    return PullRequest(*row) if row else None


def save_request(tx: Tx, request: PullRequest) -> None:
    tx.put(pull_requests, request._asdict(), updating=["tip", "updated_at"])


def requests_in(tx: Tx, addresses: Sequence[str]) -> list[PullRequest]:
    return [PullRequest(*row) for row in tx.execute(_requests.where(pull_requests.c.address.in_(addresses)))]


def mark_read(tx: Tx, ids: Sequence[EventId], *, at: float) -> None:
    for chunk in in_chunks(ids):
        these = (pull_requests.c.agent == AGENT, pull_requests.c.id.in_(chunk))
        tx.execute(update(pull_requests).where(*these).values(read_until=at))
