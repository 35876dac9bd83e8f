"""The chat commands. A command's record, its effect and its confirmation are one commit, so it acts once."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import structlog

from gateway.commands import schedules, usage, work
from gateway.config.live import LiveSettings
from gateway.gate.commands import Command, argument_of
from gateway.gate.gate import Gate
from gateway.model.channel import Channel
from gateway.model.message import Destination, Entry
from gateway.model.reasons import Done, Wait
from gateway.model.states import State
from gateway.model.text import moment
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import npub
from gateway.nostr.markers import POST_TAG, is_model_id
from gateway.outbox import marks
from gateway.outbox.compose import add_notice
from gateway.outbox.notices import MAY_NOT_APPROVE, inline_code
from gateway.relay.feed import OVERLAP_SECONDS
from gateway.relay.profiles import Profiles
from gateway.store import admission, backlog, channels, conversations, roster
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx
from gateway.telemetry.metrics import AgentMetrics, EventOutcome
from gateway.turns import budgets
from gateway.turns.limits import Limits
from gateway.turns.plan import Planner
from gateway.workers.pool import Pool

log = structlog.get_logger()

_NO_CHOICE = "default"
_CLOCK_ERROR_SECONDS = 5


class Who(Enum):
    OWNER = auto()
    ADMIN = auto()
    """The owner too."""
    APPROVER = auto()
    TEAMMATE = auto()
    """Those two, and any person whom the gate admits."""


class Commands:
    """Each action makes its change and returns the confirmation."""

    def __init__(
        self,
        settings: LiveSettings,
        store: AgentStore,
        gate: Gate,
        limits: Limits,
        planner: Planner,
        pool: Pool,
        profiles: Profiles,
        identity: Identity,
        metrics: AgentMetrics,
        *,
        started_at: float,
    ) -> None:
        self._settings = settings
        self._store = store
        self._gate = gate
        self._limits = limits
        self._planner = planner
        self._pool = pool
        self._profiles = profiles
        self._identity = identity
        self._metrics = metrics
        self._started_at = int(started_at)

    def may_use(self, command: Command, event: Event) -> bool:
        """For an author who is the owner, an admin, an approver or an admitted person."""
        match COMMANDS[command].who:
            case Who.OWNER:
                return event.pubkey == self._settings.now.owner
            case Who.ADMIN:
                return self.is_in_charge(event)
            case Who.APPROVER:
                return event.pubkey in self._settings.now.deciders
            case Who.TEAMMATE:
                return True

    async def obey(self, command: Command, event: Event, channel: Channel, *, is_live: bool = False) -> bool:
        """Says whether the command was new. One that comes live is ordered by its arrival, and others by date."""

        def write(tx: Tx) -> Done | None:
            stale = None if is_live else self._if_stale(tx, command, event)
            reason = Done.COMMAND if stale is None else Done.STALE_COMMAND
            entry = self._gate.entry(event, channel, State.DONE, reason)
            entry.is_live = is_live
            if not admission.record(tx, [entry]):
                return None
            if confirmation := COMMANDS[command].action(self, tx, entry) if stale is None else stale:
                to = Destination.under(channel.id, [event])
                add_notice(tx, self._identity, confirmation, to)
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
        """What to say of a command that catching up has found too late, which may be nothing."""
        # Whoever started the agent after a !shutdown was sent wants it running.
        if command is Command.SHUTDOWN and event.created_at < self._started_at:
            return ""
        if command in (Command.PAUSE, Command.RESUME) and _is_overtaken(tx, command, event.created_at):
            return "A later `!pause` or `!resume` stands, so this one changes nothing."
        return None

    def cancel(self, tx: Tx, entry: Entry) -> str:
        return work.cancel(tx, entry, self._only(entry), self._name_of)

    def rotate(self, tx: Tx, entry: Entry) -> str:
        work.cancel_here(tx, entry, None)
        conversations.forget_sessions(tx, entry.conversation)
        return "🔄 My next turn here starts a fresh session."

    def shut_down(self, tx: Tx, entry: Entry) -> str:
        roster.stop(tx, "shutdown")
        return "👋 Shutting down."

    def pause(self, tx: Tx, entry: Entry) -> str:
        roster.set_paused(tx, True, at=entry.ordered_at)
        marks.is_first_of_wait(tx, Wait.PAUSED, entry.channel)
        return "⏸️ Paused. Messages are kept until you say `!resume`."

    def resume(self, tx: Tx, entry: Entry) -> str:
        roster.set_paused(tx, False, at=entry.ordered_at)
        # The owner may have bought more, so a usage limit is tried again too.
        is_lifted = self._limits.lift(tx)
        channels.hear_person(tx, entry.channel, at=entry.event.created_at, certainly_new=True)
        marks.end_loop(tx, entry.channel)
        return "▶️ Resumed." + " A spent budget is lifted, for my owner's own messages only." * is_lifted

    def retry(self, tx: Tx, entry: Entry) -> str:
        return work.retry(tx, entry, self._only(entry))

    def status(self, tx: Tx, entry: Entry) -> str:
        waiting = self._limits.waiting(tx)
        state = "Running" if waiting is None else f"Waiting ({waiting.reason.replace('_', ' ')})"
        if waiting and waiting.until:
            state += f" until {moment(waiting.until, self._settings.now.timezone)}"
        heading = f"{state}." if self._only(entry) else f"{state}. {self._totals(tx)}"
        return "\n".join([heading, *work.describe(tx, entry, self._name_of)])

    def _totals(self, tx: Tx) -> str:
        counts = backlog.count_unanswered(tx)
        return (
            f"Messages: {counts[State.RUNNING]} in progress, {counts[State.QUEUED]} waiting, "
            f"{counts[State.DEAD]} in dead letters.\n"
            f"Today: {usage.line(tx, budgets.in_force(self._settings.now), 'daily')}."
        )

    def model(self, tx: Tx, entry: Entry) -> str:
        name, offered = argument_of(entry.event.content), self._pool.offered_models
        choices = "My agent names its models once it has run a turn."
        if offered is not None:
            choices = (
                f"The choices are {', '.join(map(inline_code, offered))}."
                if offered
                else "I offer no choice."
            )
        if name and self._only(entry):
            return "Only my owner or an admin can switch the model."
        if name and name != _NO_CHOICE and not (is_model_id(name) if offered is None else name in offered):
            return f"I have no model {inline_code(name)}. {choices}"
        if name:
            conversations.choose_model(tx, entry.conversation, None if name == _NO_CHOICE else name)
        model = self._planner.model_for(tx, entry.channel, entry.conversation)
        using = inline_code(model) if model else "my agent's default model"
        if name:
            return f"🧠 From my next turn in this conversation I use {using}."
        return (
            f"In this conversation I use {using}. {choices}\n"
            f"My owner or an admin can switch with `!model NAME`, and back with `!model {_NO_CHOICE}`."
        )

    def usage(self, tx: Tx, entry: Entry) -> str:
        return usage.report(tx, self._settings.now, entry.channel)

    def list_schedules(self, tx: Tx, entry: Entry) -> str:
        is_owner = entry.author == self._settings.now.owner
        return schedules.listing(tx, entry, self._only(entry), self._name_of, is_owner=is_owner)

    def unschedule(self, tx: Tx, entry: Entry) -> str:
        return schedules.cancel(tx, entry, self._only(entry))

    def help(self, tx: Tx, entry: Entry) -> str:
        rows = (item for item in COMMANDS.items() if self.may_use(item[0], entry.event))
        return "\n".join(
            ["Mention me with one of these:", *(f"- `!{name}`: {row.help}" for name, row in rows)]
        )

    def no_request(self, tx: Tx, entry: Entry) -> str:
        if not self.may_use(Command.APPROVE, entry.event):
            return MAY_NOT_APPROVE
        return (
            "That answers no open request. Reply or react to the request itself; in a forum, give its code."
        )

    def is_in_charge(self, event: Event) -> bool:
        settings = self._settings.now
        # A gateway's post can be written at anybody's request, so an agent that is an admin commands nothing.
        return event.pubkey == settings.owner or (
            event.pubkey in settings.admins and not event.value(POST_TAG)
        )

    def _only(self, entry: Entry) -> Pubkey | None:
        """A teammate's command reaches only their own messages."""
        return None if self.is_in_charge(entry.event) else entry.author

    def _name_of(self, pubkey: Pubkey) -> str:
        return inline_code(self._profiles.get(pubkey).name or f"{npub(pubkey)[:16]}…")


def _is_overtaken(tx: Tx, command: Command, date: int) -> bool:
    """Whether the last `!pause` or `!resume` is newer than this one. In doubt, a `!resume` beats a `!pause`."""
    record = roster.load(tx)
    # A time in the future was taken while this machine's clock was ahead.
    if record.switched_at is None or record.switched_at > tx.now:
        return False
    if command is Command.RESUME or record.paused:
        return date < record.switched_at
    # A date in the future shows that the author's clock is ahead, by up to what the relay accepts.
    earliest = date - OVERLAP_SECONDS if date > tx.now + _CLOCK_ERROR_SECONDS else date
    return earliest <= record.switched_at


class Row(NamedTuple):
    who: Who
    help: str
    action: Callable[[Commands, Tx, Entry], str]


# A decision that answers an open request is taken by `controls.py`, and never reaches its action.
COMMANDS = {
    Command.STATUS: Row(Who.TEAMMATE, "what I am doing, and your place in line", Commands.status),
    Command.CANCEL: Row(Who.TEAMMATE, "stop your job; from my owner or an admin, anybody's", Commands.cancel),
    Command.ROTATE: Row(Who.ADMIN, "the same, and start a fresh session", Commands.rotate),
    Command.PAUSE: Row(Who.ADMIN, "hold new turns", Commands.pause),
    Command.RESUME: Row(Who.ADMIN, "go on", Commands.resume),
    Command.RETRY: Row(Who.TEAMMATE, "run again what I failed to answer here", Commands.retry),
    Command.MODEL: Row(Who.TEAMMATE, "this conversation's model, and the choices", Commands.model),
    Command.USAGE: Row(Who.ADMIN, "today's and this month's usage, with the budgets", Commands.usage),
    Command.APPROVE: Row(
        Who.APPROVER,
        "as a reply to a request, allow it; with `always`, that tool for the session",
        Commands.no_request,
    ),
    Command.DENY: Row(Who.APPROVER, "the same, to refuse it", Commands.no_request),
    Command.SCHEDULES: Row(Who.TEAMMATE, "what I am to do later", Commands.list_schedules),
    Command.UNSCHEDULE: Row(Who.TEAMMATE, "with an id, end one of your schedules", Commands.unschedule),
    Command.SHUTDOWN: Row(Who.OWNER, "stop me", Commands.shut_down),
    Command.HELP: Row(Who.TEAMMATE, "this list", Commands.help),
}
