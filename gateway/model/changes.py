"""What a commit announces. A loop waits for the kinds that concern it, so no stage wakes another by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.nostr.ids import ChannelId, EventId, Pubkey

# `status` and `why` import this module, and start faster without the libraries that events need.
if TYPE_CHECKING:
    from gateway.model.message import Entry, Part
    from gateway.model.question import PostedQuestion


class Change:
    pass


class InboxChanged(Change):
    """A message has entered a state."""


@dataclass
class Queued(InboxChanged):
    arrivals: Sequence["Entry"] = ()
    """Empty if the messages have been queued before."""


@dataclass
class Withdrawn(InboxChanged):
    seqs: Sequence[int]


@dataclass
class Refused(InboxChanged):
    event_id: EventId
    author: Pubkey
    reason: str


@dataclass
class Buried(InboxChanged):
    """One dead letter has been made."""

    letter: str
    reason: str
    event_ids: Sequence[EventId]


class Arriving(Change):
    """Messages are about to be queued. Work that is submitted on hearing this shares their commit."""


@dataclass
class PostAdded(Change):
    parts: Sequence["Part"]


@dataclass
class LookupWanted(Change):
    """A waiting message cannot run until its author has been looked up."""

    author: Pubkey


class AdmissionChanged(Change):
    """An author who was held may now be admitted: a sibling is proven, or a channel, team or setting is new."""


class LimitsChanged(Change):
    """A pause, a usage limit or a wait has begun, moved or ended."""


class SettingsChanged(LimitsChanged):
    """A reload has replaced the agent's settings, its budgets among them."""


class FaultsChanged(LimitsChanged):
    """One of the agent's programs has failed, or works again."""


@dataclass
class QuestionsChanged(Change):
    posted: Sequence["PostedQuestion"]
    """All that are open now."""


@dataclass
class SessionForgotten(Change):
    key: str


@dataclass
class LoopCounted(Change):
    channel: ChannelId
    is_counting: bool
    """False once a person has spoken, or the agent has left."""


class SchedulesChanged(Change):
    """One has been set, or has ended."""


@dataclass
class ScheduleFired(Change):
    schedule: str
    result: str
    event_id: EventId | None


@dataclass
class ScheduleRefused(Change):
    limit: str


class Stopped(Change):
    """The agent is to stay stopped until it is reloaded."""


class ChangedElsewhere(Change):
    """A command or another agent has changed the store. It could be anything, so it sets every signal."""
