"""The owner's commands. A command's record, its effect and its confirmation are one commit, so it acts once."""

from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from gateway.gate.commands import Command
from gateway.gate.gate import Gate
from gateway.model.channel import Channel
from gateway.model.message import Entry, Purpose
from gateway.model.reasons import Done, Wait
from gateway.model.states import State
from gateway.model.text import moment
from gateway.nostr.event import Event
from gateway.outbox import marks
from gateway.outbox.agent import Agent
from gateway.outbox.compose import Destination, compose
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
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import EventOutcome
from gateway.turns.scheduler import Dispatcher

log = structlog.get_logger()

_HELP = """Mention me with one of these:
- `!status`: what I am doing, and today's usage
- `!cancel`: stop the work in hand in this conversation
- `!rotate`: the same, and start a fresh session
- `!pause`, `!resume`: hold new turns, and go on
- `!retry`: run this conversation's dead letters again
- `!approve`, `!deny`: as a reply to a request for approval
- `!shutdown`: stop me"""
_NO_REQUEST = "That answers no open request. Reply or react to the request itself; in a forum, give its code."
_SWITCHES = (Command.PAUSE, Command.RESUME)


@dataclass(slots=True)
class _Effect:
    confirmation: str
    cancelled: list[int] = field(default_factory=list)


class OwnerCommands:
    def __init__(
        self, agent: Agent, gate: Gate, turns: Dispatcher, *, started_at: float, shut_down: Callable[[], None]
    ) -> None:
        self._agent = agent
        self._gate = gate
        self._turns = turns
        self._started_at = int(started_at)
        self._shut_down = shut_down
        self._switched_at = 0

    async def obey(self, command: Command, event: Event, channel: Channel) -> bool:
        """Says whether the command was new."""
        stale = self._if_stale(command, event)
        is_stale = stale is not None
        entry = self._gate.entry(event, channel, State.DONE, Done.STALE_COMMAND if is_stale else Done.COMMAND)

        def write(tx: Tx) -> _Effect | None:
            if not admission.record(tx, [entry]).stored:
                return None
            effect = stale or self._apply(tx, command, entry)
            if effect.confirmation:
                to = Destination.under(channel.id, [event])
                outbox.add(tx, compose(self._agent.identity, Purpose.NOTICE, effect.confirmation, to))
            return effect

        effect = await self._agent.store.run(write)
        if effect is None:
            return False
        log.info("command_ignored" if is_stale else "command", command=command, event_id=event.id)
        self._agent.count(self._agent.metrics.events, EventOutcome.COMMAND)
        if not is_stale:
            self._follow_through(command, entry, effect)
        self._agent.store_changed()
        return True

    async def record_decision(self, event: Event, channel: Channel) -> bool:
        entry = self._gate.entry(event, channel, State.DONE, Done.COMMAND)
        self._agent.count(self._agent.metrics.events, EventOutcome.COMMAND)
        return bool((await self._agent.store.run(admission.record, [entry])).stored)

    def _if_stale(self, command: Command, event: Event) -> _Effect | None:
        # Whoever started the agent after a !shutdown was sent wants it running.
        if command is Command.SHUTDOWN and event.created_at < self._started_at:
            return _Effect("")
        # Catching up can bring an old command after a newer one that came live.
        if command in _SWITCHES and event.created_at < self._switched_at:
            return _Effect("A later `!pause` or `!resume` stands, so this one changes nothing.")
        return None

    def _apply(self, tx: Tx, command: Command, entry: Entry) -> _Effect:
        match command:
            case Command.CANCEL | Command.ROTATE:
                cancelled = amendments.cancel_work(tx, entry.conversation, sent_by=entry.event.created_at)
                if command is Command.CANCEL and not cancelled:
                    return _Effect("There is nothing to cancel in this conversation.")
                conversations.forget_session(tx, entry.conversation)
                fresh = "🔄 My next turn here starts a fresh session."
                return _Effect("🛑 Cancelled." if command is Command.CANCEL else fresh, cancelled)
            case Command.SHUTDOWN:
                roster.change(tx, stopped="shutdown")
                return _Effect("👋 Shutting down.")
            case Command.PAUSE:
                roster.change(tx, paused=True)
                marks.is_first_of_wait(tx, Wait.PAUSED, entry.channel)
                return _Effect("⏸️ Paused. Messages are kept until you say `!resume`.")
            case Command.RESUME:
                roster.change(tx, paused=False)
                # The owner may have bought more, so a usage limit is tried again too.
                spending.lift_limit(tx, self._turns.throttle.login)
                channels.hear_person(tx, entry.channel, at=entry.event.created_at, certainly_new=True)
                marks.end_loop(tx, entry.channel)
                return _Effect("▶️ Resumed.")
            case Command.RETRY:
                letters = dead_letters.find(
                    tx.connection, agent_ids=[tx.agent], conversation=entry.conversation
                )
                count = sum(dead_letters.replay(tx.connection, letter, now=tx.now) for letter in letters)
                if not count:
                    return _Effect("There are no dead letters in this conversation.")
                return _Effect(f"🔁 Trying {count} message{'s' * (count > 1)} again.")
            case Command.STATUS:
                return _Effect(self._status(tx))
            case Command.HELP:
                return _Effect(_HELP)
            case Command.APPROVE | Command.DENY:
                return _Effect(_NO_REQUEST)

    def _follow_through(self, command: Command, entry: Entry, effect: _Effect) -> None:
        self._turns.withdraw(effect.cancelled)
        if command is Command.ROTATE or effect.cancelled:
            self._turns.rotate(entry.conversation)
        elif command is Command.PAUSE:
            self._turns.throttle.paused = True
        elif command is Command.RESUME:
            self._turns.throttle.resume()
        elif command is Command.SHUTDOWN:
            self._shut_down()
        if command in _SWITCHES:
            self._switched_at = entry.event.created_at

    def _status(self, tx: Tx) -> str:
        settings, spent, counts = self._agent.settings, spending.today(tx), backlog.count_unanswered(tx)
        waiting = self._turns.throttle.waiting(now=tx.now)
        state = "Running" if waiting is None else f"Waiting ({waiting.reason.replace('_', ' ')})"
        if waiting and waiting.until:
            state += f" until {moment(waiting.until)}"

        def of(limit: float | None, form: str = "{:,}") -> str:
            return f" of {form.format(limit)}" if limit else ""

        return (
            f"{state}. Messages: {counts[State.RUNNING]} in progress, {counts[State.QUEUED]} waiting, "
            f"{counts[State.DEAD]} in dead letters.\n"
            f"Today: {spent.turns}{of(settings.daily_turns)} turns, {spent.tokens:,}{of(settings.daily_tokens)} "
            f"tokens, ${spent.usd:.2f}{of(settings.daily_usd, '${:.2f}')}."
        )
