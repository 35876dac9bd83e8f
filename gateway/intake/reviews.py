"""Reviews of the agent's pull requests on Buzz, which become messages in the threads that opened them."""

import asyncio
from collections.abc import Collection, Sequence

import structlog

from gateway.config.live import LiveSettings
from gateway.gate.gate import Gate
from gateway.intake.recorder import Changes, Recorder
from gateway.intake.unpublished import unpublished_entry
from gateway.model.changes import LookupWanted
from gateway.model.channel import ChannelType
from gateway.model.clock import Clock
from gateway.model.message import Destination, Entry
from gateway.model.states import State
from gateway.model.text import one_line
from gateway.nostr import kinds, pull_requests
from gateway.nostr.event import Event, Filter, is_authentic
from gateway.nostr.ids import EventId, Pubkey
from gateway.nostr.threads import Thread
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.errors import RelayError
from gateway.relay.feed import OVERLAP_SECONDS
from gateway.relay.history import read_history
from gateway.store import checkouts
from gateway.store.checkouts import PullRequest
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx

log = structlog.get_logger()

# Anybody can write notes about a repository, and each prompts a query.
_REST_SECONDS = 2.0
_VERDICTS = {"approval": "Approved", "changes-requested": "Changes requested"}


class Reviews:
    """They belong to no channel, so they are read from the relay's store. A live one only prompts that read."""

    def __init__(
        self,
        settings: LiveSettings,
        relay: Relay,
        store: AgentStore,
        community: Community,
        gate: Gate,
        recorder: Recorder,
        heard: asyncio.Event,
        clock: Clock,
    ) -> None:
        self._heard = heard
        self._settings = settings
        self._relay = relay
        self._store = store
        self._community = community
        self._gate = gate
        self._recorder = recorder
        self._clock = clock
        self._held_since: dict[EventId, float] = {}
        """The reviews whose authors are not yet proven. They are read again for as long as a message is held."""

    @property
    def filters(self) -> list[Filter]:
        return [{"kinds": [kinds.NOTE], "#a": addresses}] if (addresses := self._addresses) else []

    async def run(self) -> None:
        while True:
            try:
                if addresses := self._addresses:
                    await self._read(await self._store.run(checkouts.requests_in, addresses))
            except RelayError as error:
                log.warning("reviews_unreadable", reason=str(error))
            await self._clock.sleep(_REST_SECONDS)
            await self._clock.wait(self._heard, self._clock.now() + self._settings.now.reconcile_interval)

    @property
    def _addresses(self) -> list[str]:
        settings, relay = self._settings.now, self._relay.address.public_http
        repositories = (each.repository for each in (settings, *settings.of_channel_files))
        return sorted(
            {address for each in repositories if each and (address := each.remote.address_on(relay))}
        )

    async def _read(self, requests: Sequence[PullRequest]) -> None:
        by_id: dict[str, PullRequest] = {
            each.id: each for each in requests if each.channel in self._community.channels
        }
        if not by_id:
            return
        started = self._relay.now()
        since = int(min(started, *(each.read_until for each in by_id.values()))) - OVERLAP_SECONDS
        wanted = {"kinds": [kinds.NOTE], "#a": sorted({each.address for each in requests}), "since": since}
        held: list[Event] = []
        async for events in read_history(self._relay, [wanted], first_author=self._settings.now.owner):
            entries = [
                entry
                for event in events
                if (request := by_id.get(event.value("e") or "")) and (entry := self._entry(event, request))
            ]
            held += [entry.event for entry in entries if entry.state is State.HELD]
            await self._recorder.commit(Changes([entry for entry in entries if entry.state is State.QUEUED]))
        awaited = self._still_awaited(held, now=started)
        unread = {review.value("e") for review in awaited}
        read = [each.id for each in by_id.values() if each.id not in unread]
        await self._store.run(_end_read, read, {review.pubkey for review in awaited}, at=started)

    def _still_awaited(self, held: Sequence[Event], *, now: float) -> list[Event]:
        self._held_since = since = {review.id: self._held_since.get(review.id, now) for review in held}
        return [review for review in held if now - since[review.id] <= self._settings.now.sibling_hold]

    def _entry(self, review: Event, request: PullRequest) -> Entry | None:
        """The message for the thread, or else a held entry of the review itself, which is not to be stored."""
        channel = self._community.channel(request.channel)
        # The inbox may have pruned its record of an older review.
        is_due = review.created_at >= min(request.read_until, self._relay.now()) - OVERLAP_SECONDS
        is_member = channel.roles.get(review.pubkey) not in (None, "guest") and review.pubkey != self._gate.me
        if not (is_due and is_member and review.kind == kinds.NOTE and is_authentic(review)):
            return None
        if review.has_tag("t", "review-request"):
            return None
        judged = self._gate.judge_author(review, channel, review)
        if judged.state is State.HELD:
            return judged
        if judged.trust is None or judged.trust.is_outsider:
            return None
        thread = Thread(request.root, request.root) if request.root else None
        kind = kinds.FORUM_COMMENT if channel.type is ChannelType.FORUM else kinds.MESSAGE
        return unpublished_entry(
            self._relay.identity,
            _text(review, request),
            what="review",
            key=review.id,
            at=review.created_at,
            author=review.pubkey,
            trust=judged.trust,
            to=Destination(channel.id, kind, thread),
            conversation=request.conversation,
            from_agent=judged.from_agent,
            sibling_of=judged.sibling_of,
        )


def _end_read(tx: Tx, read: Sequence[EventId], unproven: Collection[Pubkey], *, at: float) -> None:
    checkouts.mark_read(tx, read, at=at)
    for author in unproven:
        tx.announce(LookupWanted(author))


def _text(review: Event, request: PullRequest) -> str:
    lines = [f"A review of your pull request {pull_requests.link(request.address, request.id)}"]
    lines += [words for label, words in _VERDICTS.items() if review.has_tag("t", label)]
    about = {
        name: review.value(tag)
        for name, tag in (("commit", "c"), ("file", "file"), ("side", "side"), ("line", "line"))
    }
    if parts := [f"{name} {one_line(value, 500)}" for name, value in about.items() if value]:
        lines.append(f"About: {', '.join(parts)}")
    return "\n".join([*lines, "", review.content])
