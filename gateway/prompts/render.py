"""The text of a turn's prompt. The field labels are those that Buzz's desktop app and some agents parse."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from gateway.model.channel import Channel
from gateway.model.message import Message
from gateway.model.reasons import Rerun
from gateway.model.schedule import LATE_SECONDS, MAX_CHAIN, Firing
from gateway.model.states import Trust
from gateway.model.text import duration, one_line, timestamp
from gateway.model.timing import in_words
from gateway.nostr.event import Event
from gateway.nostr.ids import EventId, Pubkey, is_hex_id
from gateway.nostr.keys import npub
from gateway.nostr.threads import thread_of
from gateway.prompts import escape
from gateway.prompts.escape import Section, section
from gateway.prompts.history import MESSAGE_CHARACTERS, Earlier, History

BATCH_CHARACTERS = 300_000
"""Shared by a batch's messages. Escaped and in UTF-8, it leaves most of an ACP line to attachments."""
_TAGS_CHARACTERS = 4000
_MAX_MENTIONS = 20

_AUTHORS = {
    Trust.OWNER: "your owner",
    Trust.SIBLING: "another agent of your owner's",
    Trust.LISTED: "listed: not your owner, but allowed to ask you things",
    Trust.GUEST: "a guest: not your owner, and nobody vouches for them",
    Trust.WORKFLOW: "a workflow: its text can come from anyone",
}
_RERUN_NOTE = (
    "An earlier attempt at the events marked Rerun was cut short, and its reply was not posted. What its tools "
    "did may already have happened: check before you repeat anything that should not be done twice."
)
_SUPERSEDED_NOTE = (
    "The new request replaces the previous one. Take that up again only if the new one asks for it."
)
_STEER_NOTE = (
    "Carry on with your work, taking this into account. Your final text is the one reply to all of it."
)

_npub = functools.lru_cache(maxsize=2048)(npub)
_name = functools.lru_cache(maxsize=2048)(escape.name)
_inline = functools.lru_cache(maxsize=1024)(escape.inline)


@dataclass(frozen=True, slots=True)
class Renderer:
    """What the text of one prompt draws on, apart from its messages."""

    channel: Channel
    name_of: Callable[[Pubkey], str | None]
    attachments: Mapping[EventId, Sequence[str]]
    """A line for each attachment of a message, already escaped."""

    def turn(self, batch: Sequence[Message]) -> list[str]:
        """The events to answer, and what to know about an earlier attempt at them."""
        limit = BATCH_CHARACTERS // len(batch)
        replaced = [message for message in batch if message.rerun is Rerun.SUPERSEDED]
        current = [message for message in batch if message.rerun is not Rerun.SUPERSEDED]
        if replaced and current:
            return [
                self._events(Section.SUPERSEDED, replaced, limit),
                self._events(Section.SUPERSEDING, current, limit),
                section(Section.NOTE, f"{_SUPERSEDED_NOTE} {_RERUN_NOTE}"),
            ]
        events = self._events(Section.EVENT if len(batch) == 1 else Section.EVENTS, batch, limit)
        return [events, *_rerun_note(batch)]

    def steer(self, messages: Sequence[Message]) -> list[str]:
        events = self._events(Section.STEER, messages, BATCH_CHARACTERS // len(messages))
        return [events, section(Section.NOTE, _STEER_NOTE), *_rerun_note(messages)]

    def context(self, event: Event, *, history_failed: bool) -> str:
        channel, thread = self.channel, thread_of(event)
        lines = [
            f"Scope: {'dm' if channel.is_dm else 'thread' if thread else 'channel'}",
            self._channel_line(),
        ]
        if channel.about and not channel.is_dm:
            lines.append(f"Description: {_inline(channel.about, 500)}")
        if thread:
            lines.append(f"Thread root: {thread.root}")
            if thread.parent != thread.root:
                lines.append(f"Parent: {thread.parent}")
        if history_failed:
            tool = "read_thread" if thread else "read_channel"
            lines.append(f"Earlier messages could not be fetched. Try {tool} if you need them.")
        return section(Section.CONTEXT, "\n".join(lines))

    def history(self, history: History, standing: Callable[[Earlier], str], *, in_thread: bool) -> str:
        lines = [
            # The standing comes before the name, which its bearer chooses.
            f"[{number}] [{standing(earlier)}] {self._person(earlier.event.pubkey)} "
            f"({timestamp(earlier.event.created_at)}{', edited' if earlier.edit else ''}): "
            + escape.quote(earlier.version.content, MESSAGE_CHARACTERS)
            + "".join(f"\nAttachment: {line}" for line in self.attachments.get(earlier.event.id, ()))
            for number, earlier in enumerate(history.messages, 1)
        ]
        return section(
            Section.THREAD if in_thread else Section.CONVERSATION,
            "\n".join(lines),
            included=len(lines),
            total=history.total,
            truncated=str(history.truncated).lower(),
        )

    def _events(self, tag: Section, messages: Sequence[Message], limit: int) -> str:
        if len(messages) == 1:
            return section(tag, self._event(messages[0], limit), type=one_line(messages[0].prompt_tag, 100))
        parts = [
            f"--- Event {number} ({one_line(message.prompt_tag, 100)}) ---\n{self._event(message, limit)}"
            for number, message in enumerate(messages, 1)
        ]
        return section(tag, "\n\n".join(parts), count=len(parts))

    def _event(self, message: Message, limit: int) -> str:
        event = message.event
        is_other_agent = message.from_agent and message.trust in (Trust.LISTED, Trust.GUEST)
        lines = [
            f"Event ID: {event.id}",
            self._channel_line(),
            f"Kind: {event.kind}",
            f"From: {self._sender(message.asker)}",
            f"Author: {_AUTHORS[message.trust]}{' (an agent)' if is_other_agent else ''}",
            f"Time: {timestamp(event.created_at)}",
        ]
        if message.edit:
            lines.append(f"Edited: {timestamp(message.edit.created_at)}")
        if message.rerun:
            lines.append(f"Rerun: {message.rerun.notice}")
        lines.append(f"Content: {escape.quote(message.text, limit)}")
        lines.append(f"Tags: {escape.as_json(event.tags, _TAGS_CHARACTERS)}")
        if parsed := self._parsed(event):
            lines.append(f"Parsed: {parsed}")
        lines += [f"Attachment: {line}" for line in self.attachments.get(event.id, ())]
        return "\n".join(lines)

    def _parsed(self, event: Event) -> str:
        thread = thread_of(event)
        parts = [f"parent={thread.parent}", f"root={thread.root}"] if thread else []
        if mentions := mentioned(event):
            parts.append(f"mentions=[{', '.join(map(self._person, mentions))}]")
        return ", ".join(parts)

    def _channel_line(self) -> str:
        name, channel_id = _inline(self.channel.name, 200), _inline(self.channel.id, 128)
        return f"Channel: {name} (#{channel_id})" if name else f"Channel: {channel_id}"

    def _sender(self, pubkey: Pubkey) -> str:
        if name := self.name_of(pubkey):
            return f"{_name(name)} (npub: {_npub(pubkey)}, hex: {pubkey})"
        return f"{_npub(pubkey)} (hex: {pubkey})"

    def _person(self, pubkey: Pubkey) -> str:
        name = self.name_of(pubkey)
        return f"{_name(name)} ({pubkey})" if name else pubkey


def schedule_note(message: Message, *, now: float) -> str | None:
    if (firing := Firing.of(message)) is None:
        return None
    kind = "a one-off" if firing.link else "a repeat"
    sentences = [
        f"Nobody has just written this. It comes from your schedule {firing.schedule}, {kind} that you set for this "
        f"person. It was due on {in_words(firing.due_at, firing.zone)}."
    ]
    if (delay := now - firing.due_at) >= LATE_SECONDS:
        sentences.append(f"It is running {duration(delay)} late: say so if you answer.")
        sentences += [] if firing.link else ["It also stands for any times that were missed since."]
    if firing.link < MAX_CHAIN:
        sentences.append("To look again, you may set one one-off, but no repeat.")
    sentences.append("With nothing to report, answer NO_REPLY.")
    return section(Section.NOTE, " ".join(sentences))


def mentioned(event: Event) -> list[Pubkey]:
    return [Pubkey(key) for key in dict.fromkeys(event.values("p")) if is_hex_id(key)][:_MAX_MENTIONS]


def _rerun_note(batch: Sequence[Message]) -> list[str]:
    return [section(Section.NOTE, _RERUN_NOTE)] if any(message.rerun for message in batch) else []
