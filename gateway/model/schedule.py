"""Work that an agent has undertaken to do later, once or again and again."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple
from zoneinfo import ZoneInfo

from gateway.model import timing
from gateway.model.message import ON_BEHALF_TAG, Destination, Message
from gateway.model.states import Trust
from gateway.nostr.ids import EventId, Pubkey

ID_LENGTH = 12
MAX_SCHEDULES = 100
MAX_CHAIN = 20
MAX_FAILURES = 3
LATE_SECONDS = 60
"""A firing that starts this long after its time says so."""
FIRING = "schedule"
"""Its kind among the messages that the gateway makes."""


class ScheduleState(StrEnum):
    ACTIVE = "active"
    SUSPENDED = "suspended"
    FIRED = "fired"
    """It has no time left, as with a one-off that has fired."""
    CANCELLED = "cancelled"
    LEFT_CHANNEL = "left_channel"


STANDING = (ScheduleState.ACTIVE, ScheduleState.SUSPENDED)
"""These are listed, and count against the limit."""


class FiringResult(StrEnum):
    """What came of a schedule's being due."""

    ON_TIME = "on_time"
    LATE = "late"
    SKIPPED = "skipped"
    """Its last firing was unfinished."""


class ScheduleLimit(StrEnum):
    COUNT = "count"
    INTERVAL = "interval"
    CHAIN = "chain"


@dataclass(frozen=True, slots=True, kw_only=True)
class Schedule:
    id: str
    text: str
    """Empty once it has ended."""
    cron: str | None
    zone: ZoneInfo
    due_at: float
    creator: Pubkey
    trust: Trust
    """That of the turn that set it."""
    from_agent: bool
    sibling_of: Pubkey | None
    to: Destination
    session: str
    """What names its conversation, in a channel where each thread has its own."""
    origin: EventId
    """The first message of the turn that set it."""
    link: int
    """A one-off's place in its chain, from 1. A repeat has 0."""
    created_at: float
    state: ScheduleState = ScheduleState.ACTIVE
    last_event: EventId | None = None
    has_last_failed: bool = False
    failures: int = 0
    """Firings in a row that became dead letters."""
    skipped: int = 0

    @property
    def repeats(self) -> str | None:
        return timing.cron_in_words(self.cron, self.zone) if self.cron else None

    @property
    def next(self) -> str | None:
        return timing.in_words(self.due_at, self.zone) if self.state is ScheduleState.ACTIVE else None

    @property
    def when(self) -> str:
        """All of its timing, for people."""
        if self.state is ScheduleState.SUSPENDED:
            return f"suspended; it ran {self.repeats}"
        return f"{self.repeats}; next on {self.next}" if self.cron else f"once, on {self.next}"


class Firing(NamedTuple):
    """What a message that a schedule made says about that schedule. It outlasts the schedule's row."""

    schedule: str
    set_at: float
    due_at: float
    link: int
    zone: ZoneInfo

    @property
    def key(self) -> str:
        return f"{self.schedule} {self.set_at:.0f} {self.due_at:.0f} {self.link} {self.zone.key}"

    @classmethod
    def of(cls, message: Message) -> "Firing | None":
        for tag in message.event.tags if message.is_unpublished else ():
            if tag[0] == ON_BEHALF_TAG and tag[2] == FIRING:
                schedule, set_at, due_at, link, zone = tag[3].split()
                return cls(schedule, float(set_at), float(due_at), int(link), ZoneInfo(zone))
        return None
