"""Claiming the next batch and planning its turn, in one transaction with the guards that may hold it back."""

import itertools
import secrets
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings, Dedup, Handling
from gateway.gate.commands import slash_command
from gateway.gate.loops import counts_as_loop
from gateway.gate.recheck import Recheck
from gateway.model.changes import LookupWanted
from gateway.model.channel import Channel
from gateway.model.message import Message
from gateway.model.plan import SavedSession, TurnPlan
from gateway.model.program import LaunchKind
from gateway.model.reasons import Dead, Held, Refusal
from gateway.model.repository import Checkout
from gateway.model.schedule import Firing
from gateway.model.states import Cause, State, Trust
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.nostr.markers import Choice, choice_in
from gateway.outbox import marks, notices
from gateway.outbox.compose import notice_to
from gateway.relay.community import Community
from gateway.store import amendments, backlog, channels, conversations, outbox, turns
from gateway.store.transaction import Tx
from gateway.store.transitions import bury, move
from gateway.turns import budgets
from gateway.turns.fate import retry_delay
from gateway.turns.limits import Clearance, Limits
from gateway.workers.homes import workspace_for
from gateway.workers.launching import may_resume, setup_digest

HEARTBEAT = "heartbeat"
"""The conversation in which heartbeats run."""
# How long a conversation waits for the worker that holds its session, before it moves to a free one.
PATIENCE_SECONDS = 10
# How soon a message is judged again, while its verdict waits for the relay.
_RECHECK_SECONDS = 0.5

_NO_CHOICE = Choice()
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
    choice: Choice = _NO_CHOICE,
    own_names: Sequence[str] = (),
) -> TurnPlan:
    """With no batch it is a heartbeat. `choice` outranks the first program's, but not a fallback's."""
    own, settings = settings, settings.for_channel(channel.id if channel else None)
    # A channel has the agent's programs, with its own model and effort wherever those are inherited.
    pairs = zip(own.programs, settings.programs, strict=False)
    program = next((here for each, here in pairs if each == clearance.program), clearance.program)
    trust = Trust.least(message.trust for message in batch)
    launch = LaunchKind(
        fallback=program.name if clearance.is_fallback else None,
        is_guest=trust.is_outsider,
        channel_file=settings.channel_file.name if settings.sandbox and settings.channel_file else None,
    )
    repository, checkout = settings.repository if batch and not trust.is_outsider else None, None
    if repository:
        who = {"agent": settings.name, "pubkey": settings.keys.pubkey}
        checkout = Checkout.of(repository.folder, batch[0].conversation, **who)
        settings = replace(settings, workspace=checkout.path)
    setup = setup_digest(settings, program)
    if clearance.is_fallback:
        choice, setup = _NO_CHOICE, f"{setup} {clearance.login}"
    command = slash_command(batch[0], own_names) if len(batch) == 1 else None
    return TurnPlan(
        id=turn_id,
        cause=(Cause.SCHEDULE if Firing.of(batch[0]) else Cause.MESSAGE) if batch else Cause.HEARTBEAT,
        started_at=now,
        conversation=batch[0].conversation if batch else HEARTBEAT,
        session_key=trust.session_key(batch[0].conversation) if batch else HEARTBEAT,
        batch=tuple(batch),
        slash_command=command,
        channel=channel,
        trust=trust,
        program=program,
        launch=launch,
        login=clearance.login,
        is_probe=clearance.is_probe,
        is_fallback=clearance.is_fallback,
        can_fall_back=clearance.can_fall_back,
        follows_outage=clearance.follows_outage,
        model=choice.model or program.model,
        effort=choice.effort or program.effort,
        permission_mode=settings.permission_mode,
        workspace=workspace_for(settings, is_guest=launch.is_guest),
        repository=repository,
        checkout=checkout,
        mcp_command=settings.mcp_command,
        mcp_servers=settings.mcp_servers,
        setup=setup,
        session=session if session and may_resume(session.setup, setup, settings) else None,
        steers=bool(batch) and not command and settings.multiple_event_handling is Handling.STEER,
        interrupted_by=_INTERRUPTERS.get(settings.multiple_event_handling, frozenset()),
        follows_thread=settings.follow_threads,
        shares_key=settings.share_key,
        counts_as_loop=bool(batch and settings.loop_limit) and counts_as_loop(batch),
        budgets=budgets.in_force(own, channel.id if channel else None),
        owner=settings.owner,
        idle_timeout=settings.idle_timeout,
        max_duration=settings.max_turn_duration,
        retry_limit=0 if settings.dedup is Dedup.DROP else settings.retry_limit,
        retry_delay=settings.retry_delay,
        max_session_turns=settings.max_turns_per_session,
        max_attachment_bytes=settings.max_attachment_bytes,
        progress_after=settings.progress_after,
    )


class Claim(NamedTuple):
    plan: TurnPlan | None = None
    needs_worker: bool = False
    next_due: float | None = None
    """When a message that is waiting out a delay may run."""


class Switch(NamedTuple):
    """The model that the owner chose in the live view of a channel."""

    model: str
    channel: ChannelId
    at: float


class Planner:
    def __init__(
        self,
        settings: LiveSettings,
        limits: Limits,
        identity: Identity,
        community: Community,
        recheck: Recheck,
    ) -> None:
        self.switched: Switch | None = None
        """It outranks the agent's own setting until that changes, or the agent restarts."""
        self._settings = settings
        self._limits = limits
        self._identity = identity
        self._community = community
        self._recheck = recheck

    def claim(
        self,
        tx: Tx,
        *,
        running: Sequence[str],
        held: Sequence[str],
        pinned: Sequence[str],
        has_worker: bool,
        or_heartbeat: bool,
        is_fallback_running: bool,
    ) -> Claim:
        """`running` conversations and `held` sessions are passed over, and `pinned` sessions for a while."""
        if (clearance := self._limits.clearance(tx, running=len(running))) is None:
            return Claim()
        if is_fallback_running and self._limits.is_last_resort(tx, clearance):
            # The running turn may show that its fallback works again, which would spare a dead letter.
            return Claim(next_due=tx.now + PATIENCE_SECONDS)
        while batch := backlog.next_batch(
            tx, busy=[*running, *held], pinned=pinned, patience=PATIENCE_SECONDS
        ):
            if not (
                self._changes_verdicts(tx, batch)
                or self._stops_loop(tx, batch)
                or self._limits.holds_back(tx, batch)
            ):
                break
        if not (has_worker and (batch or (or_heartbeat and self._limits.allows_heartbeat(tx)))):
            longest = retry_delay(self._settings.now.retry_delay, sys.maxsize, chance=1)
            return Claim(needs_worker=bool(batch), next_due=backlog.next_due(tx, longest_retry=longest))
        if not self._limits.claim(tx, clearance):
            return Claim(next_due=tx.now)
        batch = self._with_same_choice(batch, batch)
        return Claim(self._start(tx, self._before_command(batch) or batch[:1], clearance))

    def claim_more(self, tx: Tx, plan: TurnPlan, *, how: str) -> list[Message]:
        """The waiting messages that may join a running turn."""
        if plan.slash_command or not self.may_take_more(tx):
            return []
        while (more := backlog.more_for(tx, plan.batch)) and (
            self._changes_verdicts(tx, more) or self._limits.holds_back(tx, more, is_joining=True)
        ):
            pass
        more = self._before_command(self._with_same_choice(plan.batch, more))
        backlog.start(tx, more, plan.id, how=how)
        return more

    def may_take_more(self, tx: Tx) -> bool:
        return self._limits.waiting(tx) is None

    def model_for(self, tx: Tx, channel: ChannelId | None, conversation: str) -> str | None:
        """For a message that names none. A choice for the conversation beats the channel's file."""
        settings, chosen = self._settings.for_channel(channel), conversations.chosen_model(tx, conversation)
        switched = self.switched
        if switched and switched.channel == channel and not (chosen and chosen.at > switched.at):
            return switched.model
        if chosen:
            return chosen.model
        has_own = settings.channel_file and "model" in settings.channel_file.keys
        return switched.model if switched and not has_own else settings.model

    def _choice_of(self, message: Message) -> Choice:
        is_owners = message.trust is Trust.OWNER
        return choice_in(message.event, self._identity.pubkey) if is_owners else _NO_CHOICE

    def _with_same_choice(self, batch: Sequence[Message], more: list[Message]) -> list[Message]:
        """A message that asks for another model or effort waits for a turn of its own, with all behind it."""
        return list(
            itertools.takewhile(lambda each: self._choice_of(each) == self._choice_of(batch[0]), more)
        )

    def _start(self, tx: Tx, batch: list[Message], clearance: Clearance) -> TurnPlan:
        channel, conversation = (batch[0].channel, batch[0].conversation) if batch else (None, HEARTBEAT)
        model, effort = self._choice_of(batch[0]) if batch else _NO_CHOICE
        plan = make_plan(
            self._settings.now,
            batch,
            clearance,
            turn_id=new_turn_id(),
            now=tx.now,
            channel=self._community.channel(batch[0].channel) if batch else None,
            session=conversations.saved_session(
                tx, batch[0].trust.session_key(batch[0].conversation) if batch else HEARTBEAT
            ),
            choice=Choice(model or self.model_for(tx, channel, conversation), effort),
            own_names=self._community.own_names,
        )
        backlog.start(tx, batch, plan.id, how=f"batch of {len(batch)},")
        open_turn(tx, plan)
        for guest in guests_of(batch):
            backlog.postpone_guest(tx, guest, until=tx.now)
        return plan

    def _before_command(self, messages: list[Message]) -> list[Message]:
        """An agent takes a slash command as one only when it is the whole prompt."""
        names = self._community.own_names
        return list(itertools.takewhile(lambda message: not slash_command(message, names), messages))

    def _changes_verdicts(self, tx: Tx, batch: list[Message]) -> bool:
        """A stored verdict is only evidence. If any has changed, the batch must be chosen anew."""
        channel, has_changed = self._community.channel(batch[0].channel), False
        for message in batch:
            verdict = self._recheck.verdict(message, channel, now=tx.now)
            if verdict is message.trust:
                continue
            has_changed, seqs = True, [message.seq]
            if isinstance(verdict, Trust):
                if verdict.session_key(message.conversation) != message.trust.session_key(
                    message.conversation
                ):
                    amendments.forget_sessions_that_saw(tx, seqs)
                now_is = {"trust": verdict, "state_at": message.due_at}
                move(
                    tx,
                    seqs,
                    sources=[State.QUEUED],
                    to=State.QUEUED,
                    detail=f"judged again: {verdict}",
                    **now_is,
                )
            elif isinstance(verdict, Held):
                backlog.postpone(tx, message.seq, until=tx.now + _RECHECK_SECONDS)
                if verdict is not Held.CHANNEL_UNKNOWN:
                    tx.announce(LookupWanted(message.author))
            else:
                bury(tx, seqs, source=State.QUEUED, reason=Dead.NOT_ADMITTED, error=verdict.meaning)
                amendments.forget_sessions_that_saw(tx, seqs)
        return has_changed

    def _stops_loop(self, tx: Tx, batch: list[Message]) -> bool:
        channel, limit = batch[0].channel, self._settings.now.loop_limit
        if not (limit and counts_as_loop(batch)) or channels.agent_turns(tx, channel) < limit:
            return False
        seqs = [message.seq for message in batch]
        # A refusal drops the text, so what has been let in once is not refused later.
        if any(each.attempts or each.rerun for each in batch) or backlog.any_replayed(tx, seqs):
            return False
        move(tx, seqs, sources=[State.QUEUED], to=State.REFUSED, reason=Refusal.LOOP_LIMIT)
        if marks.is_first_of_loop(tx, channel):
            outbox.add(tx, notice_to(self._identity, batch, notices.loop(limit)))
        return True


def open_turn(tx: Tx, plan: TurnPlan) -> None:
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


def new_turn_id() -> str:
    return secrets.token_hex(8)


def guests_of(batch: Sequence[Message]) -> set[Pubkey]:
    return {message.event.pubkey for message in batch if message.trust is Trust.GUEST}
