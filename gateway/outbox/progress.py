"""What a progress card says: a reader of a turn's events, and the words for a wait and for the end."""

import contextlib
from collections.abc import Iterator

from gateway.acp.events import Event, Plan, PlanStep, Text, ToolCall
from gateway.model.clock import Clock
from gateway.model.plan import TurnPlan
from gateway.model.reasons import Wait
from gateway.model.states import State
from gateway.model.text import duration, several
from gateway.outbox.notices import inline_code

MAX_STEPS = 12
_STEP_LIMIT = 120
_MAX_OPEN_CALLS = 50
_SHORTEST_SILENCE, _LONGEST_SILENCE = 5.0, 120.0
_MARKS = {"completed": "✅", "in_progress": "▶️"}

WORKING = "⏳ Still working on this"
OVER_BUDGET = "⏸️ This is waiting: a budget is spent."
STOPPING = "⏸️ The gateway has stopped. Your message is kept, and I will start on it again when it is back."


class Progress:
    """It keeps only a tool call's title, so a card can never show a tool's input or output."""

    def __init__(self, plan: TurnPlan, clock: Clock) -> None:
        self.plan = plan
        self._open_questions = 0
        self._clock = clock
        self._steps: tuple[PlanStep, ...] = ()
        self._calls: dict[str, str] = {}
        self._is_writing = False
        self._heard_at = plan.started_at

    def read(self, event: Event) -> None:
        self._heard_at = self._clock.now()
        match event:
            case Plan(steps):
                self._steps = steps
            case ToolCall(has_ended=True):
                self._calls.pop(event.id, None)
            case ToolCall(title=str(title)) if event.is_new or event.id in self._calls:
                self._calls[event.id] = inline_code(title, _STEP_LIMIT)
                if len(self._calls) > _MAX_OPEN_CALLS:
                    del self._calls[next(iter(self._calls))]
        if isinstance(event, Text | ToolCall):
            self._is_writing = isinstance(event, Text)

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        self._open_questions += 1
        try:
            yield
        finally:
            self._open_questions -= 1
            self._heard_at = self._clock.now()

    def heading(self) -> str:
        return f"{WORKING}, {duration(self._clock.now() - self.plan.started_at)} so far."

    def details(self) -> str:
        """All but the time, so that it changes only when there is news."""
        silence = min(max(self.plan.progress_after, _SHORTEST_SILENCE), _LONGEST_SILENCE)
        now = [f"Now: {title}" for title in list(self._calls.values())[-1:]]
        if self._open_questions:
            now = ["I am waiting for an answer to my question."]
        elif self._clock.now() - self._heard_at >= silence:
            now.append(f"The agent has been silent for over {duration(silence)}.")
        elif not now and self._is_writing:
            now = ["Now: writing"]
        return "\n\n".join(filter(None, [_checklist(self._steps), *now]))


def _checklist(steps: tuple[PlanStep, ...]) -> str:
    """A long plan is shown from just before its first open step."""
    first_open = next((index for index, step in enumerate(steps) if step.status != "completed"), len(steps))
    start = max(min(first_open - 1, len(steps) - MAX_STEPS), 0)
    lines = [f"- ✅ {several(start, 'earlier step')}"] if start else []
    for step in steps[start : start + MAX_STEPS]:
        lines.append(f"- {_MARKS.get(step.status, '⬜')} {inline_code(step.text, _STEP_LIMIT)}")
    if (later := len(steps) - start - MAX_STEPS) > 0:
        lines.append(f"- and {several(later, 'more step')}")
    return "\n".join(lines)


def waiting(wait: str | None, *, is_retry: bool, is_behind_a_turn: bool) -> str:
    if wait:
        return f"⏸️ This is waiting: the agent is {Wait(wait).meaning}."
    if is_retry:
        return "⏳ My last attempt at this did not finish. I am waiting to try again."
    if is_behind_a_turn:
        return "⏳ I have not started on this yet: I am still working on an earlier message here."
    return "⏳ I have not started on this yet: all my workers are busy with other messages."


def ended(state: State | None, seconds: float | None) -> str:
    how = {State.DONE: "✅ Finished", State.CANCELLED: "⏹️ Cancelled"}.get(state or State.DEAD, "⚠️ Stopped")
    return f"{how}." if seconds is None else f"{how} after {duration(max(seconds, 0))}."
