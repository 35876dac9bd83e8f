"""Claiming the next batch and planning its turn, in one transaction with the guards that may hold it back."""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gateway.config.settings import AgentSettings, Dedup, Handling
from gateway.gate.loops import counts_as_loop
from gateway.model.channel import Channel
from gateway.model.message import Message
from gateway.model.plan import SavedSession, TurnPlan
from gateway.model.reasons import Refusal
from gateway.model.states import Cause, State, Trust
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.outbox import marks, notices
from gateway.outbox.compose import notice_to
from gateway.store import backlog, channels, conversations, outbox, turns
from gateway.store.transaction import Tx
from gateway.store.transitions import move
from gateway.turns.limits import Clearance, Limits, next_day
from gateway.workers.launching import setup_digest

HEARTBEAT = "heartbeat"
"""The conversation in which heartbeats run."""
# How long a conversation waits for the worker that holds its session, before it moves to a free one.
PATIENCE_SECONDS = 10

_INTERRUPTERS = {Handling.INTERRUPT: frozenset(Trust), Handling.OWNER_INTERRUPT: frozenset([Trust.OWNER])}


def make_plan(
    settings: AgentSettings,
    batch: Sequence[Message],
    clearance: Clearance,
    *,
    turn_id: str,
    now: float,
    channel: Channel | None = None,
    session: SavedSession | None = None,
    model: str | None = None,
) -> TurnPlan:
    """With no batch it is a heartbeat. `model` outranks the program's own."""
    program, setup = clearance.program, setup_digest(settings, clearance.program)
    return TurnPlan(
        id=turn_id,
        cause=Cause.MESSAGE if batch else Cause.HEARTBEAT,
        started_at=now,
        conversation=batch[0].conversation if batch else HEARTBEAT,
        batch=tuple(batch),
        channel=channel,
        trust=Trust.least(message.trust for message in batch),
        program=program,
        login=clearance.login,
        is_probe=clearance.is_probe,
        model=model or program.model,
        effort=program.effort,
        permission_mode=settings.permission_mode,
        workspace=settings.workspace,
        mcp_servers=settings.mcp_servers,
        setup=setup,
        session=session if session and session.setup == setup else None,
        steers=bool(batch) and settings.multiple_event_handling is Handling.STEER,
        interrupted_by=_INTERRUPTERS.get(settings.multiple_event_handling, frozenset()),
        follows_thread=settings.follow_threads,
        shares_key=settings.share_key,
        counts_as_loop=bool(batch and settings.loop_limit) and counts_as_loop(batch),
        idle_timeout=settings.idle_timeout,
        max_duration=settings.max_turn_duration,
        retry_limit=0 if settings.dedup is Dedup.DROP else settings.retry_limit,
        retry_delay=settings.retry_delay,
        max_session_turns=settings.max_turns_per_session,
        progress_after=settings.progress_after,
    )


class Claim(NamedTuple):
    plan: TurnPlan | None = None
    needs_worker: bool = False
    next_due: float | None = None
    """When a message that is waiting out a delay may run."""


class Planner:
    def __init__(
        self,
        settings: AgentSettings,
        limits: Limits,
        identity: Identity,
        channel: Callable[[ChannelId], Channel],
    ) -> None:
        self.chosen_model: str | None = None
        """From the owner's live view. It outranks the setting until the agent restarts."""
        self._settings = settings
        self._limits = limits
        self._identity = identity
        self._channel = channel

    def claim(
        self, tx: Tx, *, busy: Sequence[str], pinned: Sequence[str], has_worker: bool, or_heartbeat: bool
    ) -> Claim:
        """`busy` conversations have a turn running. The sessions of `pinned` ones are on a busy worker."""
        if (clearance := self._limits.clearance(tx, running=len(busy))) is None:
            return Claim()
        while batch := backlog.next_batch(tx, busy=busy, pinned=pinned, patience=PATIENCE_SECONDS):
            if not (self._stops_loop(tx, batch) or self._holds_guests(tx, batch)):
                break
        if not (batch or or_heartbeat):
            return Claim(next_due=backlog.next_due(tx))
        if not has_worker:
            return Claim(needs_worker=bool(batch), next_due=backlog.next_due(tx))
        if clearance.is_probe and not self._limits.claim_probe(tx, clearance.login):
            return Claim()
        return Claim(self._start(tx, batch, clearance))

    def claim_more(self, tx: Tx, plan: TurnPlan, *, how: str) -> list[Message]:
        """The waiting messages that may join a running turn."""
        if not self.may_take_more(tx):
            return []
        while (more := backlog.more_for(tx, plan.batch)) and self._holds_guests(tx, more):
            pass
        backlog.start(tx, more, plan.id, how=how)
        return more

    def may_take_more(self, tx: Tx) -> bool:
        return self._limits.waiting(tx) is None

    def _start(self, tx: Tx, batch: list[Message], clearance: Clearance) -> TurnPlan:
        plan = make_plan(
            self._settings,
            batch,
            clearance,
            turn_id=secrets.token_hex(8),
            now=tx.now,
            channel=self._channel(batch[0].channel) if batch else None,
            session=conversations.saved_session(tx, batch[0].conversation if batch else HEARTBEAT),
            model=self.chosen_model,
        )
        backlog.start(tx, batch, plan.id, how=f"batch of {len(batch)},")
        turns.open_turn(
            tx,
            plan.id,
            cause=plan.cause,
            channel=plan.channel.id if plan.channel else None,
            askers=plan.askers,
            event_ids=plan.event_ids,
            trust=plan.trust,
            model=plan.model,
        )
        if plan.counts_as_loop:
            channels.count_agent_turn(tx, batch[0].channel)
        for guest in guests_of(batch):
            backlog.postpone_guest(tx, guest, until=tx.now)
        return plan

    def _stops_loop(self, tx: Tx, batch: list[Message]) -> bool:
        channel, limit = batch[0].channel, self._settings.loop_limit
        if not (limit and counts_as_loop(batch)) or channels.agent_turns(tx, channel) < limit:
            return False
        seqs = [message.seq for message in batch]
        move(tx, seqs, sources=[State.QUEUED], to=State.REFUSED, reason=Refusal.LOOP_LIMIT)
        if marks.is_first_of_loop(tx, channel):
            outbox.add(tx, notice_to(self._identity, batch, notices.loop(limit)))
        return True

    def _holds_guests(self, tx: Tx, batch: list[Message]) -> bool:
        spent = [guest for guest in guests_of(batch) if self._limits.is_over_share(tx, guest)]
        for guest in spent:
            until = next_day(tx.now)
            backlog.postpone_guest(tx, guest, until=until)
            if marks.is_first_over_share(tx, guest, until=until):
                theirs = [message for message in batch if message.event.pubkey == guest]
                outbox.add(tx, notice_to(self._identity, theirs, notices.budget_share(until)))
        return bool(spent)


def guests_of(batch: Sequence[Message]) -> set[Pubkey]:
    return {message.event.pubkey for message in batch if message.trust is Trust.GUEST}
