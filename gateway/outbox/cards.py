"""Progress cards: one notice for a message that takes long, edited in place until the message is finished.

Cards bypass the outbox, where one that failed would hold back the answer. They share the reactions' allowance.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import structlog

from gateway.config.live import LiveSettings
from gateway.model.backoff import doubling
from gateway.model.changes import InboxChanged, LimitsChanged, SettingsChanged
from gateway.model.clock import Clock
from gateway.model.handover import signer_for
from gateway.model.message import Destination, Message, Purpose
from gateway.model.plan import TurnPlan
from gateway.model.reasons import Postponed, Wait
from gateway.model.states import State, Trust
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import EventId
from gateway.nostr.markers import NOTICE_TAG
from gateway.outbox import progress
from gateway.outbox.compose import compose
from gateway.outbox.progress import Progress
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.errors import Refused, RelayError
from gateway.store import cards, roster
from gateway.store.cards import Standing, StoredCard
from gateway.store.database import AgentStore
from gateway.telemetry.metrics import AgentMetrics

log = structlog.get_logger()

EDIT_SECONDS = 5.0
MAX_WAITING_CARDS = 20
# A page of Buzz's history carries only 1,000 edits and reactions, so a turn's edits get rarer as it goes on.
# These are the shares of its time so far after which news, and the time alone, are worth an edit.
_NEWS_SHARE, _TIME_SHARE = 1 / 30, 1 / 5
# Without edits, a note is posted at one, three, nine… times the setting.
_NOTE_FACTOR = 3
_LEAVING_SECONDS = 2.0


@dataclass(slots=True)
class _Card:
    stored: StoredCard
    trust: Trust = Trust.OWNER
    """The least of the turns that it has shown."""
    unsent: Event | None = None
    """The card itself, until the relay has it."""
    text: str = ""
    changed_at: float = -math.inf
    edit_date: int = 0
    not_before: float = 0.0
    failures: int = 0
    started_at: float | None = None
    takes_edits: bool = True


class Cards:
    def __init__(
        self, settings: LiveSettings, relay: Relay, store: AgentStore, metrics: AgentMetrics, clock: Clock
    ) -> None:
        self._settings = settings
        self._relay = relay
        self._store = store
        self._metrics = metrics
        self._clock = clock
        self._cards: dict[EventId, _Card] = {}
        self._turns: dict[Progress, int] = {}
        """The running turns, and how many notes each has had."""
        self._changed = store.signal(InboxChanged, LimitsChanged, SettingsChanged)
        self._reloaded = store.signal(SettingsChanged)
        self._busy = asyncio.Lock()
        self._is_leaving = False

    @contextlib.contextmanager
    def showing(self, turn: Progress) -> Iterator[None]:
        self._turns[turn] = 0
        try:
            yield
        finally:
            del self._turns[turn]

    async def take_up_stored(self) -> None:
        for stored in await self._store.run(cards.load):
            # The last process may have edited it just now.
            self._cards[stored.message] = _Card(stored, not_before=self._clock.now() + EDIT_SECONDS)

    async def run(self) -> None:
        await self.take_up_stored()
        while True:
            # Looking now and then, and not at each change, keeps this off the path of a quick answer.
            quarter = self._settings.now.progress_after / 4 or math.inf
            seconds = min(max(quarter, 0.05), 1 if self._cards else EDIT_SECONDS)
            await self._clock.wait(self._reloaded, self._clock.now() + seconds)
            self._changed.clear()
            if not await self.update():
                await self._clock.wait(self._changed)

    async def leave(self) -> None:
        """Before a stop: no card goes on saying that the agent is working."""
        self._is_leaving = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LEAVING_SECONDS):
                if self._cards:
                    await self.update()

    async def update(self) -> bool:
        """Post and edit what is due. Says whether more may fall due with no change in the store."""
        async with self._busy:
            agent, standings = await self._store.run(
                lambda tx: (roster.load(tx), cards.standings(tx, list(self._cards)))
            )
            wait = Wait.PAUSED if agent.paused else agent.wait
            for card in sorted(self._cards.values(), key=lambda card: card.changed_at):
                await self._keep_up(card, standings.get(card.stored.message), wait)
            if self._is_leaving:
                return False
            for turn in list(self._turns):
                await self._open_for_turn(turn)
            # A pause, a usage limit and a budget each have a notice of their own.
            tells_of_waits = self._relay.has_edits and self._settings.now.progress_after and not wait
            if tells_of_waits and await self._store.run(cards.has_queued):
                await self._open_for_waiting()
                return True
            return bool(self._cards or self._turns)

    async def _open_for_turn(self, turn: Progress) -> None:
        plan, notes = turn.plan, self._turns.get(turn)
        if notes is None or not plan.progress_after or not any(map(_wants_card, plan.batch)):
            return
        if self._clock.now() < plan.started_at + plan.progress_after * _NOTE_FACTOR**notes:
            return
        text = _joined(turn.heading(), turn.details())
        if not self._relay.has_edits:
            self._turns[turn] += 1
            with contextlib.suppress(RelayError):
                await self._relay.publish(self._notice(plan.batch, plan.trust, text), Lane.COSMETIC)
                self._metrics.posts.inc(Purpose.NOTICE)
        elif not any(message.event.id in self._cards for message in plan.batch):
            await self._open(plan.batch, plan.trust, text, plan.started_at)

    async def _open_for_waiting(self) -> None:
        standings = await self._store.run(cards.standings, list(self._cards))
        # At top level each card starts a thread of its own, so a running turn's does not speak for what waits.
        taken = {
            (self._cards[message].stored.channel, each.place)
            for message, each in standings.items()
            if each.place or each.state is State.QUEUED
        }
        room = MAX_WAITING_CARDS - sum(each.state is State.QUEUED for each in standings.values())
        seconds = self._settings.now.progress_after
        for message in await self._store.run(cards.overdue, seconds=seconds, but_in=taken, most=room):
            if _wants_card(message):
                await self._open([message], message.trust, self._why(message.conversation, None, attempts=0))

    def _why(self, conversation: str, wait: str | None, *, attempts: int) -> str:
        is_behind = any(turn.plan.batch and turn.plan.conversation == conversation for turn in self._turns)
        return progress.waiting(wait, is_retry=attempts > 0, is_behind_a_turn=is_behind)

    def _notice(self, batch: Sequence[Message], trust: Trust, text: str) -> Event:
        signer = signer_for(self._relay.identity, trust)
        return compose(signer, Purpose.NOTICE, text, Destination.of(batch)).parts[0]

    async def _open(
        self, batch: Sequence[Message], trust: Trust, text: str, started_at: float | None = None
    ) -> None:
        event = self._notice(batch, trust, text)
        stored = StoredCard(batch[-1].event.id, batch[-1].channel, event.id)
        # It is stored before it is sent, so that a crash in between leaves no card that nobody knows of.
        await self._store.run(cards.save, stored)
        card = self._cards[stored.message] = _Card(stored, trust, event, text, started_at=started_at)
        await self._send(card, event, text)

    async def _keep_up(self, card: _Card, standing: Standing | None, wait: str | None) -> None:
        turn = next((each for each in self._turns if _is_in(card, each.plan)), None)
        trusts = [card.trust, standing.trust if standing else Trust.GUEST]
        card.trust = Trust.least([*trusts, turn.plan.trust] if turn else trusts)
        card.started_at = turn.plan.started_at if turn else card.started_at
        if self._clock.now() < card.not_before and not self._is_leaving:
            return
        if standing is None or standing.state not in (State.QUEUED, State.RUNNING):
            await self._close(card, standing)
        elif not card.takes_edits:
            return
        elif self._is_leaving:
            await self._edit(card, progress.STOPPING)
        elif card.unsent:
            await self._send(card, card.unsent, card.text)
        elif turn and self._relay.is_short_of(Lane.COSMETIC):
            return
        elif turn:
            details, seconds = turn.details(), self._clock.now() - turn.plan.started_at
            is_news = not card.text.startswith(progress.WORKING) or card.text.partition("\n\n")[2] != details
            if self._clock.now() - card.changed_at >= seconds * (_NEWS_SHARE if is_news else _TIME_SHARE):
                await self._edit(card, _joined(turn.heading(), details))
        elif standing.reason in list(Postponed) and standing.state_at > self._clock.now():
            await self._edit(card, progress.OVER_BUDGET)
        elif standing.state is State.QUEUED:
            await self._edit(card, self._why(standing.conversation, wait, attempts=standing.attempts))

    async def _close(self, card: _Card, standing: Standing | None) -> None:
        seconds = standing.state_at - card.started_at if standing and card.started_at else None
        if card.takes_edits:
            await self._edit(card, progress.ended(standing.state if standing else None, seconds))
        if not card.takes_edits:
            # A card that cannot be edited would say for ever that the agent is working.
            await self._send(card, self._about(card, kinds.DELETION, ""), "")
        if not card.failures:
            await self._store.run(cards.forget, card.stored.message)
            del self._cards[card.stored.message]

    async def _edit(self, card: _Card, text: str) -> None:
        if text != card.text or card.failures:
            await self._send(card, self._about(card, kinds.EDIT, text), text)

    def _about(self, card: _Card, kind: int, text: str) -> Event:
        signer = signer_for(self._relay.identity, card.trust)
        tags = [["h", card.stored.channel], ["e", card.stored.card], *signer.attestation, NOTICE_TAG]
        # Readers take the newest edit, by whole seconds.
        card.edit_date = max(int(self._relay.now()), card.edit_date + 1)
        return signer.sign(kind, text, tags, at=card.edit_date)

    async def _send(self, card: _Card, event: Event, text: str) -> None:
        is_first = event is card.unsent
        try:
            await self._relay.publish(event, Lane.COSMETIC)
        except Refused as error:
            log.info("card_refused", event_id=card.stored.card, reason=str(error))
            card.takes_edits = False
        except RelayError as error:
            log.debug("card_delayed", event_id=card.stored.card, reason=str(error))
            card.failures += 1
            card.not_before = self._clock.now() + doubling(card.failures, first=EDIT_SECONDS, limit=300)
            return
        else:
            self._metrics.posts.inc(Purpose.NOTICE, amount=is_first)
        card.unsent, card.text, card.failures, card.changed_at = None, text, 0, self._clock.now()
        card.not_before = card.changed_at + (1 if is_first else EDIT_SECONDS)


def _wants_card(message: Message) -> bool:
    """Nobody is watching for the answer to an agent, a workflow or a schedule."""
    return message.from_person and not message.is_unpublished


def _is_in(card: _Card, plan: TurnPlan) -> bool:
    return any(message.event.id == card.stored.message for message in plan.batch)


def _joined(heading: str, details: str) -> str:
    return f"{heading}\n\n{details}".strip()
