"""Presence and typing, and how they share the socket's allowance with the owner's live view."""

import asyncio
import math
import time
from typing import NamedTuple

from gateway.config.settings import AgentSettings
from gateway.model.backoff import pause, staggered_pause
from gateway.model.channel import ChannelType
from gateway.nostr import kinds
from gateway.outbox.background import Background
from gateway.outbox.turn_info import TurnInfo
from gateway.relay.budget import Bucket
from gateway.relay.client import Relay
from gateway.relay.community import Community

PRESENCE_SECONDS = 60.0
PRESENCE_RETRY_SECONDS = 5.0
TYPING_SECONDS = 3.0
_TYPING_BURST = 10


class Shares(NamedTuple):
    """Events a minute."""

    frames: int
    typing: int


def shares(*, attested: bool, observed: bool) -> Shares:
    """Divide what `Relay.signal` keeps up, less one for presence, so that neither starves the other."""
    total, frames = (94, 60) if attested else (39, 19)
    return Shares(frames, total - frames) if observed else Shares(0, total)


def shares_of(settings: AgentSettings) -> Shares:
    return shares(attested=settings.auth_tag is not None, observed=settings.relay_observer)


class Presence:
    def __init__(self, relay: Relay, background: Background, *, is_on: bool) -> None:
        self._relay = relay
        self._background = background
        self._is_on = is_on
        self._wake = asyncio.Event()

    def renew(self) -> None:
        """The relay forgets presence when the socket closes."""
        self._wake.set()
        self._background.start(self._keep_up)

    async def leave(self) -> None:
        was_on, self._is_on = self._is_on, False
        if was_on:
            await self._say("offline")

    async def _keep_up(self) -> None:
        relay = self._relay
        while self._is_on and relay.is_connected and relay.is_buzz:
            self._wake.clear()
            sent = await self._say("online")
            await staggered_pause(self._wake, PRESENCE_SECONDS if sent else PRESENCE_RETRY_SECONDS)

    async def _say(self, status: str) -> bool:
        event = self._relay.identity.sign(kinds.PRESENCE, status)
        return await self._relay.signal(event, essential=True)


class Typing:
    """With more turns than the share can serve, each is shown less often, in rotation."""

    def __init__(
        self, settings: AgentSettings, relay: Relay, community: Community, background: Background
    ) -> None:
        self.settings = settings
        self._relay = relay
        self._community = community
        self._background = background
        self._share = Bucket(_TYPING_BURST, _TYPING_BURST + shares_of(settings).typing)
        self._due: dict[str, tuple[float, TurnInfo]] = {}
        self._wake = asyncio.Event()

    def start(self, turn: TurnInfo) -> None:
        to = turn.destination
        if to is None or not self.settings.typing or not self._relay.is_buzz:
            return
        if to.kind not in kinds.FORUM and self._community.channel(to.channel).type is not ChannelType.FORUM:
            self._due[turn.id] = (-math.inf, turn)
            self._wake.set()
            self._background.start(self._keep_up)

    def stop(self, turn: TurnInfo) -> None:
        if self._due.pop(turn.id, None):
            self._wake.set()

    async def _keep_up(self) -> None:
        while self._due:
            now = time.monotonic()
            due, turn = min(self._due.values(), key=lambda entry: entry[0])
            if (seconds := max(due - now, self._share.wait(now=now))) > 0:
                await pause(self._wake, seconds)
                continue
            self._due[turn.id] = (now + TYPING_SECONDS, turn)
            self._share.spend(now=now)
            if to := turn.destination:
                await self._relay.signal(self._relay.identity.sign(kinds.TYPING, "", to.tags()))
