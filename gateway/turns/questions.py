"""Asking in chat for permission to use a tool."""

import asyncio
import secrets
from collections.abc import Sequence
from typing import NamedTuple

import structlog

from gateway.model.message import Destination, Post, Purpose
from gateway.model.question import Question
from gateway.nostr import kinds
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey, is_hex_id
from gateway.nostr.threads import under
from gateway.outbox import notices
from gateway.outbox.compose import compose
from gateway.store import conversations, outbox
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics

log = structlog.get_logger()

_CLOSING_NOTICES = {"expired": notices.APPROVAL_EXPIRED, "withdrawn": notices.APPROVAL_WITHDRAWN}


class _Request(NamedTuple):
    decision: asyncio.Future[bool]
    root: str
    code: str | None


class Questions:
    def __init__(
        self,
        store: AgentStore,
        identity: Identity,
        metrics: AgentMetrics,
        approvers: Sequence[Pubkey],
        timeout: float,
    ) -> None:
        self._store = store
        self._identity = identity
        self._metrics = metrics
        self._timeout = timeout
        self._approvers = approvers
        self._open: dict[str, _Request] = {}

    async def ask(self, request: Question, to: Destination, turn: str) -> bool:
        """Cancelling this withdraws the request."""
        if not self._approvers:
            return False
        # In a forum the app can neither react to a comment nor reply to one, so a code names the request.
        code = secrets.token_hex(3) if to.kind in kinds.FORUM else None
        text = notices.approval_request(request.title, request.detail, self._timeout, code)
        post = compose(self._identity, Purpose.NOTICE, text, to, tagging=self._approvers)
        decision: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._open[post.id] = _Request(decision, under(post.parts[0]).root, code)
        result = "withdrawn"
        try:
            await self._store.run(_open, post, turn)
            await asyncio.wait([decision], timeout=self._timeout)
            result = ("approved" if decision.result() else "denied") if decision.done() else "expired"
        finally:
            del self._open[post.id]
            self._metrics.approvals.inc(result)
            log.info("approval_closed", turn=turn, result=result)
            await self._store.run(self._close, post, to, turn, _CLOSING_NOTICES.get(result))
        return result == "approved"

    async def decide(self, request_id: str, *, allow: bool, by: Pubkey) -> bool:
        """Answer the open request that has this event id, and no other. Says whether there was one."""
        if not self._open or not is_hex_id(request_id):
            return False
        post = await self._store.run(outbox.post_with, request_id, list(self._open))
        return self._settle(self._open.get(post or ""), request_id, allow=allow, by=by)

    def decide_by_code(self, code: str, *, allow: bool, by: Pubkey) -> bool:
        request = next((each for each in self._open.values() if each.code == code), None)
        return self._settle(request, code, allow=allow, by=by)

    def is_asking_in(self, root: str) -> bool:
        return any(request.root == root for request in self._open.values())

    def _settle(self, request: _Request | None, name: str, *, allow: bool, by: Pubkey) -> bool:
        if by not in self._approvers or request is None or request.decision.done():
            return False
        log.info("approval_decided", request=name, allowed=allow, by=by)
        request.decision.set_result(allow)
        return True

    def _close(self, tx: Tx, post: Post, to: Destination, turn: str, notice: str | None) -> None:
        if conversations.close_approvals(tx, post.id) and notice:
            below = Destination(to.channel, to.kind, under(post.parts[0]), (to.thread,) if to.thread else ())
            outbox.add(tx, compose(self._identity, Purpose.NOTICE, notice, below), turn)


def _open(tx: Tx, post: Post, turn: str) -> None:
    outbox.add(tx, post, turn)
    conversations.open_approval(tx, post.id, post.parts[0])
