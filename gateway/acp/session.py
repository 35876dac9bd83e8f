"""One ACP session: its model, effort and mode, and its turns, one at a time.

A turn is a `Prompt`, which the session's owner sends, or a `LateTurn`, which the agent opens by saying or asking
something with no prompt running. Both have `result()` and `cancel()`, and their events reach every `listen`er.

Late turns. Set `on_late`. It is called before the turn's first event is published: listen and set `late.ask`
within it, and await `late.result()` in a task. `late.origin` is what was passed with the prompt that started the
work, or else with the last one. None opens before a prompt has completed, in a replay, after a cancel or a
timeout (until a prompt completes again), or without `on_late`. A prompt waits for an open late turn to end.

Background work. `background` lists what is known to run, or to have ended with its report still to come. Each
change is also a `BackgroundChanged` event. Closing the session ends that work.

Questions. A permission that the mode does not settle, a plan to approve and an elicitation each reach `ask` as a
`Question`, and `ask` is cancelled when the turn is, or the agent withdraws it. The idle timeout rests meanwhile.
`gateway.model.question_reply` turns a person's words into the `Decision` of an elicitation. One that wants a
secret is declined unasked. A plan that is refused with nobody asked becomes part of the answer.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gateway.acp.answer import Answer
from gateway.acp.background import Background
from gateway.acp.connection import Connection
from gateway.acp.events import BackgroundWork, Event, OptionsChanged, Reader, TurnEnded
from gateway.acp.info import WorkerInfo
from gateway.acp.jsonrpc import Json, RpcError, call_guarded, dig, string
from gateway.acp.late import LateTurn, opens_turn
from gateway.acp.options import current_value, offered, selectors
from gateway.acp.prompt import Prompt
from gateway.acp.questions import WITHDRAWN, Questions
from gateway.acp.tool_calls import ToolCalls
from gateway.acp.turn import Limits, TurnContext
from gateway.acp.updates import UpdateParser
from gateway.acp.usage import UsageMeter
from gateway.model.outcome import Cancelled, Completed, Failure, FailureKind, Outcome, TurnResult, WorkerError
from gateway.model.question import Ask
from gateway.model.text import one_line

OPTION_TIMEOUT = 30.0
WARNING_LIMIT = 400
REPLAY_SILENCE = 0.3
REPLAY_LIMIT = 30.0

_CHOSEN = ("model", "thought_level")
_NOT_AVAILABLE = "is not available, so the default is used"
_MAY_BE_THE_SESSIONS_FAULT = (FailureKind.ERROR, FailureKind.IDLE_TIMEOUT)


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
    free_tools: frozenset[str] = frozenset()
    """Those that are allowed in every mode, with nobody asked."""
    is_sandboxed: bool = False
    spent_usd: float | None = None
    """The last `cumulative_cost_usd` of a session to resume. Else its next turn's cost can be unknown."""
    defaults: tuple[str | None, str | None] = (None, None)
    """The last `defaults` of a session to resume. Claude resumes with the model of the last turn."""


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
        self.missing_model: str | None = None
        """The model that was asked for, if the agent does not offer it or refused it."""
        self.on_late: Callable[[LateTurn], None] | None = None
        """Called as each late turn opens. Without it none does, and what the agent says between prompts is dropped."""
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
        self._late: LateTurn | None = None
        self._limits = Limits(0, 0)
        """Those of the latest prompt, which also hold for the late turns after it."""
        self._origin: object = None
        self._earlier_origin: object = None
        self._takes_late_turns = False
        self._held: list[Event] = []
        """What arrived behind a prompt's result, until that prompt has ended."""
        self._last_failure: FailureKind | None = None
        self._update_count = 0
        self._defaults = {
            category: value
            for category, value in zip(_CHOSEN, spec.defaults, strict=True)
            if value and resumed
        }
        self._parser = UpdateParser(info.profile)
        self._background = Background(self._publish)
        self._readers: list[Reader] = []
        self._freed: bool | None = None
        """None until it is closed; then whether that freed what it held."""
        self._context = TurnContext(
            connection,
            info,
            session_id,
            spec.permission_mode,
            spec.free_tools,
            meter,
            self._background,
            publish=self._publish,
            spoil=self._spoil,
            on_late_answer=self._hand_out,
            on_end=self._on_end,
        )

    @property
    def usable(self) -> bool:
        return self._connection.alive and not self.spoiled and self._freed is None

    @property
    def background(self) -> tuple[BackgroundWork, ...]:
        """The known work that closing the session would end. If the worker has ended, the work that was lost."""
        return self._background.work

    @property
    def defaults(self) -> tuple[str | None, str | None]:
        """What the model and the effort were before `use` changed them."""
        model, effort = map(self._defaults.get, _CHOSEN)
        return model, effort

    def listen(self, reader: Reader) -> Callable[[], None]:
        """Give `reader` every event from now on, in order, also between prompts. Returns how to stop that."""
        self._readers.append(reader)
        return lambda: self._readers.remove(reader)

    def prompt(
        self,
        blocks: list[Json],
        *,
        idle_timeout: float,
        max_duration: float,
        ask: Ask | None = None,
        origin: object = None,
    ) -> Prompt:
        """Send a prompt at once, or as soon as an open late turn has ended. The previous one must have its result.

        `origin` is any value. It comes back with the background work and the late turns that this prompt starts.
        """
        if self._prompt is not None:
            raise RuntimeError("A session runs one prompt at a time")
        self._limits, self._origin = Limits(idle_timeout, max_duration), origin
        self._prompt = prompt = Prompt(self._context, blocks, self._limits, ask)
        if self._late is None:
            self._begin(prompt)
        return prompt

    async def use(self, model: str | None, effort: str | None) -> None:
        """Choose these from the next prompt on. None is what the session began with. Raises WorkerError."""
        self.missing_model = None
        self.warnings = [text for text in self.warnings if _NOT_AVAILABLE not in text]
        # The model comes first, since it decides which efforts are offered.
        for category, word, value in (("model", "model", model), ("thought_level", "effort", effort)):
            before = current_value(self.config, category)
            if value and await self._choose(category, value):
                if before and before.isprintable():
                    self._defaults.setdefault(category, before)
            elif value:
                self.missing_model = value if category == "model" else self.missing_model
                choices = ", ".join(offered(self.config, category)) or "no choice"
                self.warn(f"The {word} {value} {_NOT_AVAILABLE}. Offered: {choices}")
            elif default := self._defaults.pop(category, None):
                await self._choose(category, default)

    async def close(self) -> bool:
        """End the session. False if the agent keeps what it holds, so that only a restart frees that."""
        if self._prompt is not None:
            self._prompt.cancel()
            await self._prompt.result()
        self._takes_late_turns = False
        if self._late is not None:
            self._late.finish()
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
        self._parser.banner = (string(dig(opened, "_meta", "piAcp", "startupInfo")) or "").strip()
        self._take_config(opened)
        self.model = current_value(self.config, "model")
        await self.use(self._spec.model, self._spec.effort)
        await self._apply_mode(self._spec.permission_mode)
        if self._spec.title and self._info.takes_title:
            # Only for the agent's own list of sessions, so nothing waits for it.
            self._connection.peer.request(
                "session/set_title", {"sessionId": self.id, "title": self._spec.title}
            )

    async def await_replay(self) -> None:
        """Some agents answer `session/load` first, and replay the history afterwards with nothing to mark its end."""
        for _ in range(round(REPLAY_LIMIT / REPLAY_SILENCE)):
            count = self._update_count
            await asyncio.sleep(REPLAY_SILENCE)
            if count == self._update_count:
                return

    def warn(self, text: str) -> None:
        self.warnings.append(one_line(text, WARNING_LIMIT))

    def on_update(self, update: Json) -> None:
        self._update_count += 1
        self._receive(self._parser.parse(update))

    def on_request(self, method: str, params: Json) -> Awaitable[Json]:
        if self._prompt is not None and self._prompt.has_reply:
            return self._answer_after(self._prompt, method, params)
        if self._prompt is not None and self._prompt.is_sent:
            return self._prompt.answer_request(method, params)
        self._open_late_turn()
        if self._late is not None:
            return self._late.answer_request(method, params)
        if self._takes_late_turns:
            # Nobody can be asked, but the mode still decides.
            unattended = Questions(
                self._spec.permission_mode,
                self._spec.free_tools,
                ToolCalls(),
                lambda _: None,
                None,
                self._publish,
                lambda: None,
            )
            return unattended.answer(method, params)
        return asyncio.sleep(0, WITHDRAWN[method])

    def on_disconnect(self) -> None:
        if self._late is not None:
            self._late.finish()

    async def _answer_after(self, prompt: Prompt, method: str, params: Json) -> Json:
        await prompt.result()
        return await self.on_request(method, params)

    def _begin(self, prompt: Prompt) -> None:
        first_text = string(dig(prompt.blocks[0], "text")) if prompt.blocks else None
        self._parser.runs_command = (first_text or "").startswith("/")
        self._earlier_origin, self._background.origin = self._background.origin, self._origin
        prompt.begin()

    def _receive(self, event: Event) -> None:
        prompt = self._prompt
        if (
            prompt is not None
            and prompt.has_reply
            and (self._held or (opens_turn(event) and not prompt.takes(event)))
        ):
            self._held.append(event)
            return
        if opens_turn(event) and not (prompt is not None and prompt.is_sent):
            self._open_late_turn()
        self._publish(event)

    def _publish(self, event: Event) -> None:
        self.meter.read(event)
        if isinstance(event, OptionsChanged):
            self._take_config({"configOptions": event.options})
        for reader in tuple(self._readers):
            call_guarded(reader, event)
        in_prompt = self._prompt is not None and self._prompt.takes(event)
        if self._takes_late_turns or in_prompt:  # A replayed history starts no work.
            self._background.read(event, in_prompt=in_prompt)
        if self._late is not None:
            self._late.read(event)
        elif self._prompt is not None and in_prompt:
            self._prompt.read(event)

    def _open_late_turn(self) -> None:
        if self._late is None and self._takes_late_turns and self.on_late is not None:
            self._background.origin = self._background.origin_of_late_turn(default=self._background.origin)
            self._late = LateTurn(self._context, self._limits, self._background.origin)
            call_guarded(self.on_late, self._late)
            self._background.announce()

    def _hand_out(self, answer: Answer) -> None:
        """Make a late turn of what turned out not to be the running prompt's answer."""
        if self.on_late is not None:
            origin = self._background.origin_of_late_turn(default=self._earlier_origin)
            late = LateTurn(self._context, self._limits, origin, answer)
            call_guarded(self.on_late, late)
            late.finish()
            self._background.announce()

    def _on_end(self, turn: object, result: TurnResult) -> None:
        waiting = None
        if turn is self._prompt:
            if self._prompt is not None and self._prompt.is_sent:
                self._learn_from(result.outcome)
            self._prompt, self._parser.runs_command = None, False
        elif turn is self._late:
            self._late, waiting = None, self._prompt
            self._takes_late_turns &= not _was_interrupted(result.outcome)
        self._publish(TurnEnded(result, late=isinstance(turn, LateTurn)))
        if waiting is not None:
            self._begin(waiting)
        elif isinstance(turn, Prompt):
            held, self._held = self._held, []
            for event in held:
                self._receive(event)

    def _learn_from(self, outcome: Outcome) -> None:
        if isinstance(outcome, Completed):
            self.needs_instructions, self._takes_late_turns, self._last_failure = False, True, None
        elif _was_interrupted(outcome):
            self._takes_late_turns = False
        if (
            isinstance(outcome, Failure)
            and outcome.kind in _MAY_BE_THE_SESSIONS_FAULT
            and not outcome.transient
        ):
            # Something in its history may be what fails, whatever the error's words are.
            self.spoiled |= outcome.kind is self._last_failure
            self._last_failure = outcome.kind

    async def _apply_mode(self, mode: str) -> None:
        profile = self._info.profile
        names = profile.modes.get(mode, (mode,))
        if mode == "bypassPermissions" and self._spec.is_sandboxed:
            names = (*profile.unconfined_modes, *names)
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


def _was_interrupted(outcome: Outcome) -> bool:
    timed_out = isinstance(outcome, Failure) and outcome.kind in (
        FailureKind.IDLE_TIMEOUT,
        FailureKind.TURN_CAP,
    )
    return timed_out or isinstance(outcome, Cancelled)
