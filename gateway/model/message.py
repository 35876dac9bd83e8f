"""A message on its way through the inbox, and an event on its way out."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from gateway.model.channel import Channel, ChannelType
from gateway.model.reasons import Origin, Rerun
from gateway.model.states import State, Trust
from gateway.nostr import kinds
from gateway.nostr.event import Event, Tag
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.nostr.markers import is_from_workflow
from gateway.nostr.threads import Thread, thread_of, under

UNPUBLISHED = "unpublished:"
"""What the prompt tag of a message starts with if the gateway made it, and the relay has never seen it."""
ON_BEHALF_TAG = "buzz:on-behalf"
"""Marks such an event. Anybody can write this tag, so it decides only where the answer goes."""

AFTER_ALL_DATES = 2**40


@dataclass(slots=True)
class Entry:
    """An event with the gate's verdict, ready to be stored."""

    event: Event
    channel: ChannelId
    conversation: str
    place: str
    """Messages with the same place are answered together: a thread's root, or "" for the top level."""
    state: State
    reason: str | None = None
    trust: Trust | None = None
    from_agent: bool = False
    prompt_tag: str = ""
    edit: Event | None = None
    speaks_for: Pubkey | None = None
    """Who is judged in place of the signer: a workflow's owner, or whom an unpublished message is from."""
    sibling_of: Pubkey | None = None
    """The owner whose agent the author has been proven to be."""
    origin: tuple[Origin, str] | None = None
    """For `why`, with a detail."""
    is_live: bool = False
    """For a command: whether it came over the socket, and so after everything that is stored."""

    @property
    def ordered_at(self) -> int:
        """The date to compare with other events' dates. Any clock can be wrong, so arrival counts where it is known."""
        return AFTER_ALL_DATES if self.is_live else self.event.created_at

    @property
    def author(self) -> Pubkey:
        return self.speaks_for or self.event.pubkey

    @property
    def is_admitted_person(self) -> bool:
        return self.trust is not None and not (self.from_agent or _is_workflow(self))


@dataclass(frozen=True, slots=True)
class Message:
    """An admitted event, as a turn sees it."""

    seq: int
    event: Event
    channel: ChannelId
    conversation: str
    place: str
    trust: Trust
    from_agent: bool = False
    prompt_tag: str = "@mention"
    edit: Event | None = None
    """The author's newest edit, if it came while the message was waiting."""
    attempts: int = 0
    """Turns that it has failed in."""
    worker_exits: int = 0
    rerun: Rerun | None = None
    due_at: float = 0.0
    speaks_for: Pubkey | None = None
    sibling_of: Pubkey | None = None

    @property
    def author(self) -> Pubkey:
        return self.speaks_for or self.event.pubkey

    @property
    def text(self) -> str:
        return (self.edit or self.event).content

    @property
    def is_unpublished(self) -> bool:
        """Such a message gets no reaction and a turn of its own."""
        return self.prompt_tag.startswith(UNPUBLISHED)

    @property
    def asker(self) -> Pubkey:
        return self.author if self.is_unpublished else self.event.pubkey

    @property
    def from_person(self) -> bool:
        return not (self.from_agent or _is_workflow(self))


def open_places(batch: Sequence[Message]) -> list[str]:
    """Where a message must be to join this batch.

    A top-level batch takes a reply to one of its messages. It is then answered in that thread, and takes no other's.
    """
    if thread := next((message.place for message in batch if message.place), None):
        return [thread]
    return ["", *(message.event.id for message in reversed(batch))]


def _is_workflow(message: Entry | Message) -> bool:
    """A guest's workflow has only a guest's trust."""
    return message.trust is Trust.WORKFLOW or (
        message.trust is Trust.GUEST and is_from_workflow(message.event)
    )


@dataclass(frozen=True, slots=True)
class Destination:
    channel: ChannelId
    kind: int = kinds.MESSAGE
    thread: Thread | None = None
    fallbacks: tuple[Thread, ...] = ()

    @classmethod
    def under(cls, channel: ChannelId, events: Sequence[Event]) -> "Destination":
        """Under the newest of these events, or failing that one of the others."""
        newest_first = sorted(events, key=lambda event: event.created_at)[::-1]
        kind = kinds.FORUM_COMMENT if newest_first[0].kind in kinds.FORUM else kinds.MESSAGE
        if newest_first[0].value(ON_BEHALF_TAG):
            # The relay takes no reply to an event that it lacks, so the answer goes where the event would be.
            thread = thread_of(newest_first[0])
            return cls(channel, kinds.FORUM_POST if kind != kinds.MESSAGE and not thread else kind, thread)
        first, *others = map(under, newest_first)
        return cls(channel, kind, first, tuple(others))

    @classmethod
    def of(cls, batch: Sequence[Message]) -> "Destination":
        return cls.under(batch[0].channel, [message.event for message in batch])

    @classmethod
    def top_of(cls, channel: Channel) -> "Destination":
        return cls(channel.id, kinds.FORUM_POST if channel.type is ChannelType.FORUM else kinds.MESSAGE)

    def tags(self) -> list[Tag]:
        return [["h", self.channel], *(self.thread.tags() if self.thread else ())]


class Purpose(StrEnum):
    REPLY = "reply"
    NOTICE = "notice"
    TOOL = "tool"


@dataclass(frozen=True, slots=True)
class Post:
    """Signed events that go out in order: one message, or the parts of a long one."""

    id: str
    purpose: Purpose
    parts: tuple[Event, ...]
    fallbacks: tuple[Thread, ...] = ()
    """Where else it may go if its parent is gone, best first. The top level comes after these."""


@dataclass(frozen=True, slots=True)
class Part:
    """One event of a post, as the outbox holds it."""

    seq: int
    post: str
    purpose: Purpose
    turn: str | None
    event: Event
    fallbacks: tuple[Thread, ...]
    attempts: int
    added_at: float
