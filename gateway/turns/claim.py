"""Choosing the next batch and starting it, in one transaction with the guards that may hold it back."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway.gate.loops import LoopGuard
from gateway.model.message import Message
from gateway.model.reasons import Refusal
from gateway.model.states import State, Trust
from gateway.nostr.ids import Pubkey
from gateway.outbox import marks, notices
from gateway.outbox.agent import Agent
from gateway.outbox.compose import notice_to
from gateway.store import backlog, channels, outbox, spending
from gateway.store.transaction import Tx
from gateway.store.transitions import move
from gateway.turns.limits import GUEST_SHARE, Throttle, next_day

# How long a conversation waits for the worker that holds its session, before it moves to a free one.
PATIENCE_SECONDS = 10
# How long the other agents on a login wait for the one that is trying it.
_PROBE_SECONDS = 300


@dataclass(frozen=True, slots=True)
class Wish:
    busy: Sequence[str]
    tied: Sequence[str]
    has_worker: bool
    must_probe: bool


@dataclass(slots=True)
class Claim:
    batch: list[Message] = field(default_factory=list)
    turn: str = field(default_factory=lambda: secrets.token_hex(8))
    needs_worker: bool = False
    next_due: float | None = None
    limited_until: float | None = None
    """The login's usage limit as it now stands, if this was to be a probe."""
    refused: list[Message] = field(default_factory=list)
    noticed: bool = False


class Claimer:
    def __init__(self, agent: Agent, loops: LoopGuard, throttle: Throttle) -> None:
        self._agent = agent
        self._loops = loops
        self._throttle = throttle

    def claim(self, tx: Tx, wish: Wish) -> Claim:
        claim = Claim()
        while batch := backlog.next_batch(tx, busy=wish.busy, tied=wish.tied, patience=PATIENCE_SECONDS):
            if not (self._stops_loop(tx, batch, claim) or self._holds_guests(tx, batch, claim)):
                break
        if not batch:
            claim.next_due = backlog.next_due(tx)
        elif not wish.has_worker:
            claim.needs_worker = True
        elif not wish.must_probe or spending.claim_probe(tx, self._throttle.login, seconds=_PROBE_SECONDS):
            self._start(tx, batch, claim)
        if wish.must_probe:
            claim.limited_until = spending.limited_until(tx, self._throttle.login)
        return claim

    def claim_more(self, tx: Tx, running: Sequence[Message], turn: str, *, how: str) -> Claim:
        """The waiting messages that may join a running batch."""
        claim = Claim(turn=turn)
        while (more := backlog.more_for(tx, running)) and self._holds_guests(tx, more, claim):
            pass
        claim.batch = more
        backlog.start(tx, more, turn, how=how)
        return claim

    def _start(self, tx: Tx, batch: list[Message], claim: Claim) -> None:
        claim.batch = batch
        backlog.start(tx, batch, claim.turn, how=f"batch of {len(batch)},")
        if self._loops.counts(batch):
            channels.count_agent_turn(tx, batch[0].channel)
        for guest in guests_of(batch):
            backlog.postpone_guest(tx, guest, until=tx.now)

    def _stops_loop(self, tx: Tx, batch: list[Message], claim: Claim) -> bool:
        channel, limit = batch[0].channel, self._loops.limit
        if not self._loops.counts(batch) or channels.agent_turns(tx, channel) < limit:
            return False
        seqs = [message.seq for message in batch]
        move(tx, seqs, sources=[State.QUEUED], to=State.REFUSED, reason=Refusal.LOOP_LIMIT)
        claim.refused += batch
        if marks.is_first_of_loop(tx, channel):
            self._notice(tx, batch, notices.loop(limit), claim)
        return True

    def _holds_guests(self, tx: Tx, batch: list[Message], claim: Claim) -> bool:
        if not self._throttle.has_budget:
            return False
        shares = {
            guest: max(self._throttle.shares_used(spending.today(tx, guest))) for guest in guests_of(batch)
        }
        spent = [guest for guest, share in shares.items() if share >= GUEST_SHARE]
        for guest in spent:
            until = next_day(tx.now)
            backlog.postpone_guest(tx, guest, until=until)
            if marks.is_first_over_share(tx, guest, until=until):
                theirs = [message for message in batch if message.event.pubkey == guest]
                self._notice(tx, theirs, notices.budget_share(until), claim)
        return bool(spent)

    def _notice(self, tx: Tx, batch: Sequence[Message], text: str, claim: Claim) -> None:
        outbox.add(tx, notice_to(self._agent.identity, batch, text))
        claim.noticed = True


def guests_of(batch: Sequence[Message]) -> set[Pubkey]:
    return {message.event.pubkey for message in batch if message.trust is Trust.GUEST}
