"""One ACP session: its model, effort and mode, and its prompts, one at a time."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gateway.acp.connection import Connection
from gateway.acp.events import Event, OptionsChanged, Reader, TurnEnded, read_update
from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Json, RpcError, call_guarded
from gateway.acp.options import current_value, offered, selectors
from gateway.acp.prompt import Prompt, TurnContext
from gateway.acp.usage import UsageMeter
from gateway.model.outcome import Completed, Failure, FailureKind, WorkerError
from gateway.model.question import Ask
from gateway.model.text import one_line

OPTION_TIMEOUT = 30.0
WARNING_LIMIT = 400


@dataclass(frozen=True)
class SessionSpec:
    cwd: Path
    mcp_servers: Sequence[Json] = field(default=(), repr=False)
    instructions: str = field(default="", repr=False)
    title: str | None = None
    model: str | None = None
    effort: str | None = None
    permission_mode: str = "bypassPermissions"
    """As ACP spells it."""
    spent_usd: float | None = None
    """The last `cumulative_cost_usd` of a session to resume. Else its next turn's cost can be unknown."""


class Session:
    def __init__(
        self,
        connection: Connection,
        info: WorkerInfo,
        spec: SessionSpec,
        session_id: str,
        *,
        meter: UsageMeter,
        resumed: bool,
        on_freed: Callable[["Session"], None],
    ) -> None:
        self.id = session_id
        self.resumed = resumed
        self.needs_instructions = False
        """Whether the caller must put the instructions in the prompt. It ends with the first success."""
        self.model: str | None = None
        self.warnings: list[str] = []
        self.config: Json = {}
        """`configOptions`, `modes` and `models`, as the agent sent them."""
        self.spoiled = False
        """Whether it is beyond use, even if it were resumed."""
        self.meter = meter
        self._connection = connection
        self._info = info
        self._spec = spec
        self._on_freed = on_freed
        self._prompt: Prompt | None = None
        self._readers: list[Reader] = []
        self._freed: bool | None = None
        """None until it is closed; then whether that freed what it held."""
        self._context = TurnContext(
            connection, info, session_id, spec.permission_mode, meter, self._publish, self._spoil
        )

    @property
    def usable(self) -> bool:
        return self._connection.alive and not self.spoiled and self._freed is None

    def listen(self, reader: Reader) -> Callable[[], None]:
        """Give `reader` every event from now on, in order, also between prompts. Returns how to stop that."""
        self._readers.append(reader)
        return lambda: self._readers.remove(reader)

    def prompt(
        self, blocks: list[Json], *, idle_timeout: float, max_duration: float, ask: Ask | None = None
    ) -> Prompt:
        """Send a prompt at once. The previous one must have its result."""
        if self._prompt is not None:
            raise RuntimeError("A session runs one prompt at a time")
        self._prompt = Prompt(
            self._context, blocks, idle_timeout=idle_timeout, max_duration=max_duration, ask=ask
        )
        return self._prompt

    async def switch_model(self, model_id: str) -> bool:
        """Use another of the offered models from the next prompt on."""
        try:
            return await self._choose("model", model_id)
        except WorkerError:
            return False

    async def close(self) -> bool:
        """End the session. False if the agent keeps what it holds, so that only a restart frees that."""
        if self._prompt is not None:
            self._prompt.cancel()
            await self._prompt.result()
        if self._freed is None:
            self._freed = False
            if self._info.takes_close and self._connection.alive:
                try:
                    await self._call("session/close", {})
                except WorkerError:
                    return not self._connection.alive
                self._freed = self._info.can_close
            if self._freed:
                self._on_freed(self)
        return self._freed or not self._connection.alive

    async def configure(self, opened: Json) -> None:
        """Apply the model, the effort and the mode, in that order: each can change what the next offers."""
        self._take_config(opened)
        self.model = current_value(self.config, "model")
        for category, word, value in (
            ("model", "model", self._spec.model),
            ("thought_level", "effort", self._spec.effort),
        ):
            if value and not await self._choose(category, value):
                choices = ", ".join(offered(self.config, category)) or "no choice"
                self.warn(f"The {word} {value} is not available, so the default is used. Offered: {choices}")
        await self._apply_mode(self._spec.permission_mode)
        if self._spec.title and self._info.takes_title:
            # Only for the agent's own list of sessions, so nothing waits for it.
            self._connection.peer.request(
                "session/set_title", {"sessionId": self.id, "title": self._spec.title}
            )

    def warn(self, text: str) -> None:
        self.warnings.append(one_line(text, WARNING_LIMIT))

    def on_update(self, update: Json) -> None:
        self._publish(read_update(update, self._info.profile))

    def on_permission_request(self, params: Json) -> Awaitable[Json] | None:
        return self._prompt.answer_request(params) if self._prompt else None

    def _publish(self, event: Event) -> None:
        self.meter.read(event)
        if isinstance(event, OptionsChanged):
            self._take_config({"configOptions": event.options})
        elif isinstance(event, TurnEnded):
            self._prompt = None
            self.needs_instructions &= not isinstance(event.result.outcome, Completed)
        if self._prompt is not None:
            self._prompt.read(event)
        for reader in tuple(self._readers):
            call_guarded(reader, event)

    async def _apply_mode(self, mode: str) -> None:
        names = self._info.profile.modes.get(mode, (mode,))
        names = tuple(name for name in names if name in offered(self.config, "mode"))
        for name in names:
            if await self._choose("mode", name):
                return
        if mode == "bypassPermissions":
            return  # The gateway grants whatever is asked, in any of the agent's modes.
        if names:
            detail = f"The agent refused its mode {names[0]}, without which {mode} would not restrict it"
            raise WorkerError(Failure(FailureKind.ERROR, detail))
        self.warn(f"The agent has no mode for {mode}, so only what it asks permission for is restricted")

    async def _choose(self, category: str, value: str) -> bool:
        """Set a value, only if it is offered: some agents accept any, and one can crash on it."""
        for way in selectors(self.config, category):
            if value not in way.values:
                continue
            try:
                reply = await self._call(way.method, way.params | {way.value_key: value})
            except WorkerError as error:
                if isinstance(error.__cause__, RpcError):
                    continue
                raise
            self._take_config(reply)
            if category == "model":
                self.model = value
                self.meter.model_changed()
            return True
        return value == current_value(self.config, category) and value not in offered(self.config, category)

    async def _call(self, method: str, params: Json) -> Json:
        return await self._connection.call(method, {"sessionId": self.id} | params, timeout=OPTION_TIMEOUT)

    def _take_config(self, source: Json) -> None:
        self.config |= {key: source[key] for key in ("configOptions", "modes", "models") if source.get(key)}
        self.model = current_value({"configOptions": source.get("configOptions")}, "model") or self.model

    def _spoil(self) -> None:
        self.spoiled = True
