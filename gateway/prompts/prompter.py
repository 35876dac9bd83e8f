"""Gathering what a prompt needs. What cannot be fetched in time is left out: it never fails a turn."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog
from cachetools import TTLCache

from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Json
from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings
from gateway.model.channel import Channel, ChannelType
from gateway.model.message import Message
from gateway.model.seen import Draft, Seen
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.prompts import escape, render, standing
from gateway.prompts.attachments import Attachments, attachment_tags, fetch_attachments
from gateway.prompts.history import Above, Earlier, History, Search, search_for
from gateway.relay import documents
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.relay.errors import RelayError

log = structlog.get_logger()
T = TypeVar("T")

FETCH_SECONDS = 2.0
# Once a fetch has timed out, the next ones must not wait in full for the same silent relay.
_HURRIED_SHARE = 0.15
_RECENT_SECONDS = 60
_RESERVED_REQUESTS = 5


@dataclass(frozen=True, slots=True)
class Fetched:
    """What the relay had for a batch's prompt."""

    batch: Sequence[Message]
    history: History | None
    """None if it could not be fetched."""
    is_of_thread: bool


class Prompter:
    def __init__(
        self,
        settings: LiveSettings,
        relay: Relay,
        community: Community,
        passes_gate: Callable[[Event, Channel, Event | None], bool],
    ) -> None:
        self._settings = settings
        self._relay = relay
        self._community = community
        self._passes_gate = passes_gate
        self._hurry_until = -math.inf
        self._recent: TTLCache[tuple[str, str], str] = TTLCache(256, _RECENT_SECONDS)

    async def instructions(self, channel: Channel | None, workspace: Path | None = None) -> str:
        """The standing context of a new session, which may be empty. A heartbeat's session has no channel."""
        configured = standing.configured(self._in_force(channel.id if channel else None, workspace))
        fetched = await asyncio.gather(*self._documents(channel)) if channel else []
        return "\n\n".join(filter(None, [*configured, *fetched]))

    async def fetch(self, batch: Sequence[Message], seen: Seen) -> Fetched:
        """The history that a session has not `seen`, and the names of the people in the prompt."""
        channel, limit = self._community.channel(batch[0].channel), self._settings.now.context_message_limit
        search = search_for(self._relay, channel, batch, limit, self._passes_gate)
        strangers = self._community.profiles.unasked(message.asker for message in batch)
        seconds = FETCH_SECONDS * (_HURRIED_SHARE if time.monotonic() < self._hurry_until else 1)
        if strangers:
            # Not worth a wait of their own, but they can share this one.
            strangers += [
                self._relay.identity.pubkey,
                *(key for each in batch for key in render.mentioned(each.event)),
            ]
            history, _ = await asyncio.gather(
                self._history(search, seen, seconds),
                self._community.profiles.load(strangers, timeout=seconds),
            )
        else:
            history = await self._history(search, seen, seconds)
        return Fetched(batch, history, isinstance(search, Search) and search.root is not None)

    async def turn(
        self, fetched: Fetched, info: WorkerInfo, *, instructions: str | None, workspace: Path | None = None
    ) -> Draft:
        """`instructions` are for a session that has no system prompt and has not had them yet."""
        batch, history = fetched.batch, fetched.history
        channel, earlier = self._community.channel(batch[0].channel), history.messages if history else ()
        attachments = Attachments()
        if earlier or any(map(attachment_tags, batch)):
            settings = self._in_force(channel.id, workspace)
            attachments = await fetch_attachments(
                self._relay, settings, batch, info, patience=FETCH_SECONDS, history=earlier
            )

        renderer = render.Renderer(channel, self._name_of, attachments.lines)
        texts = [instructions, renderer.context(batch[-1].event, history_failed=history is None)]
        if history and earlier:
            standing_of = partial(self._standing, channel=channel)
            texts.append(renderer.history(history, standing_of, in_thread=fetched.is_of_thread))
        note = render.schedule_note(batch[0], now=time.time())
        blocks = _text_blocks([*texts, *renderer.turn(batch), note]) + attachments.blocks
        return Draft(blocks, _ids(batch), _edits(batch) + tuple(each.version.id for each in earlier))

    async def steer(
        self, messages: Sequence[Message], info: WorkerInfo, workspace: Path | None = None
    ) -> Draft:
        """For a turn that is running. It waits for attachments only."""
        attachments = await fetch_attachments(
            self._relay,
            self._in_force(messages[0].channel, workspace),
            messages,
            info,
            patience=FETCH_SECONDS,
        )
        renderer = render.Renderer(
            self._community.channel(messages[0].channel), self._name_of, attachments.lines
        )
        return Draft(
            _text_blocks(renderer.steer(messages)) + attachments.blocks, _ids(messages), _edits(messages)
        )

    def command(self, text: str) -> list[Json]:
        return _text_blocks([escape.without_file_references(text)])

    def heartbeat(self, now: float, instructions: str | None) -> list[Json]:
        return _text_blocks([instructions, standing.heartbeat(self._settings.now, now)])

    def first_message(self, instructions: str | None) -> list[Json]:
        """Empty if none is set."""
        text = self._settings.now.initial_message
        return _text_blocks([instructions, text]) if text else []

    def _in_force(self, channel: ChannelId | None, workspace: Path | None) -> AgentSettings:
        """A turn may work in another folder than its channel's, as a sandboxed guest's does."""
        settings = self._settings.for_channel(channel)
        return (
            replace(settings, workspace=workspace)
            if workspace and workspace != settings.workspace
            else settings
        )

    def _documents(self, channel: Channel) -> Iterable[Awaitable[str]]:
        relay, settings = self._relay, self._settings.now
        if owner := settings.owner:
            if settings.memory:
                yield self._document(
                    ("memory", ""), partial(documents.read_memory, relay, owner), standing.memory
                )
            huddle = partial(documents.read_huddle_instructions, relay, channel.id, owner)
            yield self._document(("huddle_instructions", channel.id), huddle, standing.huddle)
        if channel.type in (ChannelType.STREAM, ChannelType.FORUM):
            canvas = partial(documents.read_canvas, relay, channel.id)
            yield self._document(("canvas", channel.id), canvas, standing.canvas)

    async def _document(
        self, key: tuple[str, str], read: Callable[[], Awaitable[T]], show: Callable[[T], str]
    ) -> str:
        """Nothing on a failure: an agent told that its memory is empty would overwrite it."""
        # A burst of new sessions would otherwise queue for the relay's budget, and use up history's share.
        if (recent := self._recent.get(key)) is not None and self._relay.is_short_of(Lane.CONTEXT):
            return recent
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                text = self._recent[key] = show(await read())
        except (RelayError, TimeoutError) as error:
            self._note_failure(key[0], error)
            return ""
        return text

    async def _history(self, search: Search | Above | None, seen: Seen, seconds: float) -> History | None:
        """None if it could not be fetched."""
        if search is None:
            return History()
        # Most top-level messages stand alone, so in a burst they leave the last requests to threads and tools.
        if isinstance(search, Above) and self._relay.is_short_of(Lane.CONTEXT, requests=_RESERVED_REQUESTS):
            return None
        deadline = time.monotonic() + seconds
        try:
            async with asyncio.timeout(seconds):
                page = await self._relay.fetch(search.filters(), Lane.CONTEXT)
        except (RelayError, TimeoutError) as error:
            self._note_failure("history", error)
            return None
        history = search.choose(page.events, seen)
        authors = {earlier.event.pubkey for earlier in history.messages}
        authors -= {message.event.pubkey for message in search.batch}
        await self._community.profiles.load(
            self._community.profiles.unasked(authors), timeout=deadline - time.monotonic()
        )
        return history

    def _standing(self, earlier: Earlier, channel: Channel) -> str:
        event = earlier.event
        if not self._passes_gate(event, channel, earlier.edit):
            return "untrusted"
        if event.pubkey == self._relay.identity.pubkey:
            return "you"
        return "owner" if event.pubkey == self._settings.now.owner else "allowed"

    def _name_of(self, pubkey: Pubkey) -> str | None:
        return self._community.profiles.get(pubkey).name

    def _note_failure(self, what: str, error: Exception) -> None:
        if isinstance(error, TimeoutError):
            self._hurry_until = time.monotonic() + 5 * FETCH_SECONDS
        reason = str(error) or "no answer in time"
        log.warning("context_unavailable", agent=self._settings.now.name, what=what, error=reason)


def _text_blocks(texts: Iterable[str | None]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]


def _ids(messages: Sequence[Message]) -> tuple[EventId, ...]:
    return tuple(message.event.id for message in messages)


def _edits(messages: Sequence[Message]) -> tuple[EventId, ...]:
    return tuple(message.edit.id for message in messages if message.edit)
