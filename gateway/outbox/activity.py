"""The one way in to everything that shows an agent at work."""

import asyncio
import contextlib
import time
from functools import partial

from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Direction, Json, Tap
from gateway.acp.session import Session
from gateway.config.settings import AgentSettings
from gateway.model.outcome import TurnResult
from gateway.nostr.event import Event, Filter
from gateway.outbox.background import Background, contained
from gateway.outbox.live_view.controls import (
    CancelTurn,
    Control,
    Controls,
    SwitchModel,
    Unsupported,
    result_of,
)
from gateway.outbox.live_view.observer import Observer
from gateway.outbox.owner import OwnerLine
from gateway.outbox.reactions import Reactions
from gateway.outbox.signals import Presence, Typing
from gateway.outbox.turn_info import TurnInfo
from gateway.outbox.turn_metrics import TurnMetrics
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.store.database import AgentStore

OFFLINE_SECONDS = 2.0


class Activity:
    """The synchronous methods only take note, and never raise. Sending is up to `run`."""

    def __init__(
        self, settings: AgentSettings, relay: Relay, store: AgentStore, community: Community
    ) -> None:
        self._settings = settings
        self._background = Background()
        self._reactions = Reactions(relay, store)
        self._presence = Presence(relay, self._background, is_on=settings.presence)
        self._typing = Typing(settings, relay, community, self._background)
        self._metrics: TurnMetrics | None = None
        self._observer: Observer | None = None
        self._controls: Controls | None = None
        if settings.owner is None:
            return
        line = OwnerLine(relay.identity, settings.owner)
        self._metrics = TurnMetrics(relay, line, self._background)
        if settings.relay_observer:
            self._controls = Controls(line, started_at=time.time())
            self._observer = Observer(settings, relay, line, self._background)
        about = {"relayUrl": settings.relay_url, "agentCommand": settings.agent_command}
        self._emit("harness_started", about | {"parallelism": settings.agents, "relayObserver": True})

    async def run(self) -> None:
        """Runs until cancelled, or until the store raises, as it does when the lease is lost."""
        async with self._background.running():
            await self._reactions.run()

    async def go_offline(self) -> None:
        """Call while the socket is open. `run` may be running or cancelled."""
        with contained(), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(OFFLINE_SECONDS), asyncio.TaskGroup() as group:
                await self._presence.leave()
                for sender in (self._metrics, self._observer):
                    if sender:
                        group.create_task(self._background.finish(sender.send))
                await self._reactions.clear()

    def use_settings(self, settings: AgentSettings) -> None:
        """A former owner is shown nothing more. What is switched on takes a new `Activity`."""
        self._typing.settings = settings
        if settings.owner != self._settings.owner or not settings.relay_observer:
            self._observer = self._controls = None
        if settings.owner != self._settings.owner:
            self._metrics = None

    @contained()
    def connected(self) -> None:
        self._presence.renew()
        if self._observer:
            self._observer.resume()

    @contained()
    def turn_started(self, turn: TurnInfo) -> None:
        self._typing.start(turn)
        if self._observer:
            self._observer.turn_started(turn)

    @contained()
    def session_ready(self, turn: TurnInfo, session: Session, *, is_new: bool) -> None:
        if self._observer:
            self._observer.session_ready(turn, session, is_new=is_new)

    @contained()
    def turn_ended(
        self, turn: TurnInfo, result: TurnResult | None, session: Session | None, *, harness: str
    ) -> None:
        self._typing.stop(turn)
        if self._observer:
            self._observer.turn_ended(turn, result)
        if self._metrics and result:
            self._metrics.record(turn, result, session, harness)

    @contained()
    def worker_started(self, index: int, info: WorkerInfo) -> None:
        result = {"agentInfo": {"name": info.name, "version": info.version}}
        self._emit("agent_initialized", {"agentIndex": index, "initializeResult": result}, index)

    def tap(self, index: int) -> Tap | None:
        return partial(self._on_traffic, index) if self._observer else None

    def lifecycle(self, state: str, error: str | None = None) -> None:
        """listening, waking, ready or failed. Only a lazy pool's is shown."""
        settings = self._settings
        if settings.lazy_pool:
            about = {"pubkey": settings.keys.pubkey, "relayUrl": settings.relay_url}
            news = {"startNonce": settings.start_nonce or "", "lifecycle": state, "error": error}
            self._emit("managed_agent_runtime_lifecycle", about | news)

    @property
    def global_filters(self) -> list[Filter]:
        return [self._controls.filter] if self._controls else []

    def read_control(self, event: Event) -> CancelTurn | SwitchModel | None:
        """The caller acts on it, and says with `control_result` how that went."""
        with contained():
            control = self._controls.read(event, now=time.time()) if self._controls else None
            if not isinstance(control, Unsupported):
                return control
            self.control_result(control, "unsupported")
        return None

    @contained()
    def control_result(self, control: Control, status: str) -> None:
        if self._observer:
            self._observer.emit("control_result", result_of(control, status), channel=control.channel)

    @contained()
    def _emit(self, kind: str, payload: Json, index: int | None = None) -> None:
        if self._observer:
            self._observer.emit(kind, payload, index)

    @contained()
    def _on_traffic(self, index: int, direction: Direction, message: Json) -> None:
        if self._observer:
            self._observer.traffic(index, direction, message)
