"""Looks up authors' profiles in the background, in groups, to learn which are the owner's other agents."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.gate.verdicts import Verdict, VerdictCache
from gateway.model.backoff import pause
from gateway.nostr import kinds
from gateway.nostr.attestation import attested_owner
from gateway.nostr.event import Event, newest
from gateway.nostr.ids import Pubkey

MAX_GROUP = 32
LOOKUP_SECONDS = 2.0
_MAX_SKIPPED_RETRIES = 3


class ProfileSource(Protocol):
    async def wait_for_turn(self) -> None:
        """Returns when the lookups' share of the relay's budget allows a request."""

    async def fetch(self, authors: Sequence[Pubkey], *, timeout: float) -> list[Event] | None:
        """One request, with no retry: the authentic events in its answer, or None if it failed."""


@dataclass(frozen=True, slots=True)
class Findings:
    verdicts: dict[Pubkey, Verdict]
    answered: bool
    """Whether the relay answered, so that an indeterminate author has no usable profile."""
    profiles: Sequence[Event]


@dataclass(slots=True)
class _Wanted:
    retry_at: float | None
    """A copy of the cache's retry time, because a flood can evict a waiting author's record."""
    group_limit: int = MAX_GROUP
    is_owed: bool = False
    """One lookup is made even if none of the author's messages is held."""


class SiblingLookups:
    """Looks up each wanted author, and retries with backoff until there is a verdict or no more need."""

    def __init__(
        self,
        owner: Pubkey | None,
        source: ProfileSource,
        on_findings: Callable[[Findings], Awaitable[None]],
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.cache = VerdictCache()
        self._owner = owner
        self._source = source
        self._on_findings = on_findings
        self._clock = clock
        self._wanted: dict[Pubkey, _Wanted] = {}
        self._in_flight: set[Pubkey] = set()
        self._skipped_retries = 0
        self._changed = asyncio.Event()

    def is_sibling(self, author: Pubkey, event: Event) -> bool | None:
        """What is proven of an author, by the cache or by an authentic event, without asking the relay."""
        known = self.cache.is_sibling(author, now=self._clock())
        if not known and self._owner and event.pubkey == author and event.value("auth") == self._owner:
            return attested_owner(event) == self._owner or known
        return known

    def set_owner(self, owner: Pubkey | None) -> None:
        """Every verdict was about the former owner."""
        if owner != self._owner:
            self._owner, self.cache = owner, VerdictCache()

    def is_throttled(self, author: Pubkey) -> bool:
        retry_at = self.cache.retry_at(author)
        return retry_at is not None and self._clock() < retry_at

    def want(self, author: Pubkey) -> None:
        if author not in self._wanted and self.cache.is_sibling(author, now=self._clock()) is None:
            self._wanted[author] = _Wanted(self.cache.retry_at(author))
            self._changed.set()

    def want_once(self, author: Pubkey) -> None:
        """For an author whom the hold does not list, such as that of a review or of a queued message."""
        self.want(author)
        if wanted := self._wanted.get(author):
            wanted.is_owed = True

    def want_only(self, authors: Collection[Pubkey]) -> None:
        self._wanted = {
            author: wanted for author, wanted in self._wanted.items() if wanted.is_owed or author in authors
        }
        for author in authors:
            self.want(author)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as lookups:
            while True:
                await self._source.wait_for_turn()
                if group := self.take_due():
                    lookups.create_task(self.look_up(group), name="sibling lookup")
                    # The lookup must use its rate budget before the next one checks that budget.
                    await asyncio.sleep(0)
                else:
                    await pause(self._changed, self._seconds_until_due())

    def take_due(self) -> list[Pubkey]:
        """The authors for the next request: new ones first, but a due retry is skipped only a few times."""
        now = self._clock()
        due = sorted((item for item in self._idle() if item[1] <= now), key=lambda item: item[1])
        if not due:
            return []
        retries = [item for item in due if item[1] > -math.inf]
        if retries and self._skipped_retries >= _MAX_SKIPPED_RETRIES:
            due = retries
        # One author's profile can fail a whole request. So a failed group is retried in halves, and its
        # authors are grouped only with those who have the same limit.
        limit = self._wanted[due[0][0]].group_limit
        group = [author for author, _ in due if self._wanted[author].group_limit == limit][:limit]
        self._skipped_retries = self._skipped_retries + 1 if retries and retries[0][0] not in group else 0
        self._in_flight.update(group)
        return group

    async def look_up(self, group: Sequence[Pubkey]) -> None:
        events = await self._source.fetch(group, timeout=LOOKUP_SECONDS)
        profiles = {author: _profile_of(author, events or ()) for author in group}
        verdicts = {
            author: self.cache.remember(author, self._judge(profile), now=self._clock())
            for author, profile in profiles.items()
        }
        for author, verdict in verdicts.items():
            if verdict is not Verdict.INDETERMINATE:
                self._wanted.pop(author, None)
            elif author in self._wanted:
                limit = MAX_GROUP if events is not None else max(len(group) // 2, 1)
                self._wanted[author] = _Wanted(self.cache.retry_at(author), limit)
        if events is not None:
            self._raise_group_limits(len(group))
        await self._on_findings(Findings(verdicts, events is not None, list(filter(None, profiles.values()))))
        self._in_flight.difference_update(group)
        self._changed.set()

    def _raise_group_limits(self, size: int) -> None:
        """Called when a group of this size succeeds. If many authors have so low a limit, the cause was an
        outage and not a profile, so their groups may grow again.
        """
        limited = [wanted for wanted in self._wanted.values() if wanted.group_limit == size]
        if len(limited) > MAX_GROUP:
            for wanted in limited:
                wanted.group_limit = min(size * 2, MAX_GROUP)

    def _judge(self, profile: Event | None) -> Verdict:
        if profile is None:
            return Verdict.INDETERMINATE
        is_sibling = self._owner is not None and attested_owner(profile) == self._owner
        return Verdict.SIBLING if is_sibling else Verdict.NOT_SIBLING

    def _idle(self) -> list[tuple[Pubkey, float]]:
        return [
            (author, -math.inf if wanted.retry_at is None else wanted.retry_at)
            for author, wanted in self._wanted.items()
            if author not in self._in_flight
        ]

    def _seconds_until_due(self) -> float | None:
        soonest = min((due for _, due in self._idle()), default=None)
        return None if soonest is None else max(soonest - self._clock(), 0)


def _profile_of(author: Pubkey, events: Sequence[Event]) -> Event | None:
    return newest([event for event in events if event.kind == kinds.PROFILE and event.pubkey == author])
