"""The chat commands. A command's record, its effect and its confirmation are one commit, so it acts once."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import structlog

from gateway.config.live import LiveSettings
from gateway.gate.commands import Command
from gateway.gate.gate import Gate
from gateway.model.changes import ChangedElsewhere
from gateway.model.channel import Channel
from gateway.model.message import Destination, Entry, Purpose
from gateway.model.reasons import Done, Wait
from gateway.model.states import State
from gateway.model.text import moment
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.outbox import marks
from gateway.outbox.compose import compose
from gateway.store import (
    admission,
    amendments,
    backlog,
    channels,
    conversations,
    dead_letters,
    outbox,
    roster,
    spending,
)
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics, EventOutcome
from gateway.turns.limits import Limits

log = structlog.get_logger()


class Who(Enum):
    OWNER = auto()
    APPROVER = auto()


class Commands:
    """Each action makes its change and returns the confirmation."""

    def __init__(
        self,
        settings: LiveSettings,
        store: AgentStore,
        gate: Gate,
        limits: Limits,
        identity: Identity,
        metrics: AgentMetrics,
        *,
        started_at: float,
    ) -> None:
        self._settings = settings
        self._store = store
        self._gate = gate
        self._limits = limits
        self._identity = identity
        self._metrics = metrics
        self._started_at = int(started_at)

    async def obey(self, command: Command, event: Event, channel: Channel) -> bool:
        """Says whether the command was new."""

        def write(tx: Tx) -> Done | None:
            stale = self._if_stale(tx, command, event)
            reason = Done.COMMAND if stale is None else Done.STALE_COMMAND
            if not admission.record(tx, [entry := self._gate.entry(event, channel, State.DONE, reason)]):
                return None
            if confirmation := COMMANDS[command].action(self, tx, entry) if stale is None else stale:
                to = Destination.under(channel.id, [event])
                outbox.add(tx, compose(self._identity, Purpose.NOTICE, confirmation, to))
            return reason

        if reason := await self._store.run(write):
            log.info(
                "command" if reason is Done.COMMAND else "command_ignored", command=command, event_id=event.id
            )
            self._metrics.events.inc(EventOutcome.COMMAND)
        return reason is not None

    async def record_decision(self, event: Event, channel: Channel) -> bool:
        self._metrics.events.inc(EventOutcome.COMMAND)
        entry = self._gate.entry(event, channel, State.DONE, Done.COMMAND)
        return bool(await self._store.run(admission.record, [entry]))

    def _if_stale(self, tx: Tx, command: Command, event: Event) -> str | None:
        """What to say of a command that comes too late, which may be nothing."""
        # Whoever started the agent after a !shutdown was sent wants it running.
        if command is Command.SHUTDOWN and event.created_at < self._started_at:
            return ""
        # Catching up can bring an old command after a newer one that came live.
        if command in (Command.PAUSE, Command.RESUME) and event.created_at < (
            roster.load(tx).switched_at or 0
        ):
            return "A later `!pause` or `!resume` stands, so this one changes nothing."
        return None

    def cancel(self, tx: Tx, entry: Entry) -> str:
        cancelled = amendments.cancel_work(tx, entry.conversation, sent_by=entry.event.created_at)
        if not (cancelled or conversations.has_background(tx, entry.conversation)):
            return "There is nothing to cancel in this conversation."
        conversations.forget_sessions(tx, entry.conversation)
        return "🛑 Cancelled."

    def rotate(self, tx: Tx, entry: Entry) -> str:
        self.cancel(tx, entry)
        conversations.forget_sessions(tx, entry.conversation)
        return "🔄 My next turn here starts a fresh session."

    def shut_down(self, tx: Tx, entry: Entry) -> str:
        roster.stop(tx, "shutdown")
        return "👋 Shutting down."

    def pause(self, tx: Tx, entry: Entry) -> str:
        roster.set_paused(tx, True, at=entry.event.created_at)
        marks.is_first_of_wait(tx, Wait.PAUSED, entry.channel)
        return "⏸️ Paused. Messages are kept until you say `!resume`."

    def resume(self, tx: Tx, entry: Entry) -> str:
        roster.set_paused(tx, False, at=entry.event.created_at)
        # The owner may have bought more, so a usage limit is tried again too.
        self._limits.lift(tx)
        channels.hear_person(tx, entry.channel, at=entry.event.created_at, certainly_new=True)
        marks.end_loop(tx, entry.channel)
        return "▶️ Resumed."

    def retry(self, tx: Tx, entry: Entry) -> str:
        letters = dead_letters.find(tx.connection, agent_ids=[tx.agent], conversation=entry.conversation)
        if not (count := sum(dead_letters.replay(tx.connection, letter, now=tx.now) for letter in letters)):
            return "There are no dead letters in this conversation."
        tx.announce(ChangedElsewhere())
        return f"🔁 Trying {count} message{'s' * (count > 1)} again."

    def status(self, tx: Tx, entry: Entry) -> str:
        settings, spent, counts = self._settings.now, spending.today(tx), backlog.count_unanswered(tx)
        waiting = self._limits.waiting(tx)
        state = "Running" if waiting is None else f"Waiting ({waiting.reason.replace('_', ' ')})"
        if waiting and waiting.until:
            state += f" until {moment(waiting.until, settings.timezone)}"

        def of(limit: float | None, form: str = "{:,}") -> str:
            return f" of {form.format(limit)}" if limit else ""

        return (
            f"{state}. Messages: {counts[State.RUNNING]} in progress, {counts[State.QUEUED]} waiting, "
            f"{counts[State.DEAD]} in dead letters.\n"
            f"Today: {spent.turns}{of(settings.daily_turns)} turns, {spent.tokens:,}{of(settings.daily_tokens)} "
            f"tokens, ${spent.usd:.2f}{of(settings.daily_usd, '${:.2f}')}."
        )

    def help(self, tx: Tx, entry: Entry) -> str:
        lines = (f"- `!{command}`: {row.help}" for command, row in COMMANDS.items())
        return "\n".join(["Mention me with one of these:", *lines])

    def no_request(self, tx: Tx, entry: Entry) -> str:
        return (
            "That answers no open request. Reply or react to the request itself; in a forum, give its code."
        )


class Row(NamedTuple):
    who: Who
    help: str
    action: Callable[[Commands, Tx, Entry], str]


# A decision that answers an open request is taken by `controls.py`, and never reaches its action.
COMMANDS = {
    Command.STATUS: Row(Who.OWNER, "what I am doing, and today's usage", Commands.status),
    Command.CANCEL: Row(Who.OWNER, "stop the work in hand in this conversation", Commands.cancel),
    Command.ROTATE: Row(Who.OWNER, "the same, and start a fresh session", Commands.rotate),
    Command.PAUSE: Row(Who.OWNER, "hold new turns", Commands.pause),
    Command.RESUME: Row(Who.OWNER, "go on", Commands.resume),
    Command.RETRY: Row(Who.OWNER, "run this conversation's dead letters again", Commands.retry),
    Command.APPROVE: Row(Who.APPROVER, "as a reply to a request for approval, allow it", Commands.no_request),
    Command.DENY: Row(Who.APPROVER, "the same, to refuse it", Commands.no_request),
    Command.SHUTDOWN: Row(Who.OWNER, "stop me", Commands.shut_down),
    Command.HELP: Row(Who.OWNER, "this list", Commands.help),
}
