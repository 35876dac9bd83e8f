"""The work that a session is known to run outside its turns, and which prompt started each piece."""

import asyncio
import time
from collections.abc import Iterable

from gateway.acp.events import BackgroundChanged, BackgroundWork, Event, Reader, TaskList, ToolCall
from gateway.acp.jsonrpc import dig, string
from gateway.model.text import one_line

WORK_LIMIT = 100
TITLE_LIMIT = 200
REPORT_WAIT = 60.0
"""How long work that has ended still counts, so that the model has time to begin its report."""


class Background:
    def __init__(self, publish: Reader) -> None:
        self.origin: object = None
        """That of the latest turn, which any new work is put down to."""
        self.work: tuple[BackgroundWork, ...] = ()
        self._publish = publish
        self._running: dict[str, BackgroundWork] = {}
        self._open_calls: set[str] = set()
        self._unreported: list[BackgroundWork] = []
        self._ended_in_prompt: BackgroundWork | None = None
        self._agent_lists_tasks = False

    def read(self, event: Event, *, in_prompt: bool) -> None:
        if isinstance(event, TaskList):
            self._agent_lists_tasks = True
            for task_id in [each for each in self._running if each not in event.titles]:
                self._end(self._running.pop(task_id), in_prompt=in_prompt)
            for task_id, title in event.titles.items():
                self._add(task_id, title)
        elif not isinstance(event, ToolCall):
            return
        elif event.status == "failed" or (event.has_ended and event.id in self._open_calls):
            self._running.pop(event.id, None)
            self._open_calls.discard(event.id)
        elif event.in_background and not self._agent_lists_tasks:
            self._add(event.id, string(dig(event.input, "description")) or event.title)
        self.announce()

    def adopt(self, calls: Iterable[ToolCall]) -> None:
        """Count tool calls that go on after their turn, until each ends."""
        for call in calls:
            self._add(call.id, call.title)
            self._open_calls |= {call.id} & self._running.keys()
        self.announce()

    def origin_of_late_turn(self, *, default: object) -> object:
        """The origin of the work that a late turn most likely reports on. Call it once for each."""
        cause = self._unreported.pop(0) if self._unreported else self._ended_in_prompt
        self._ended_in_prompt = None
        if cause is None and self._running:
            cause = next(iter(self._running.values()))
            if not self._agent_lists_tasks and cause.id not in self._open_calls:
                del self._running[cause.id]  # Such an agent gives no other sign that the work has ended.
        return cause.origin if cause else default

    def _add(self, work_id: str, title: str | None) -> None:
        if work_id not in self._running and len(self._running) < WORK_LIMIT:
            title = one_line(title or "", TITLE_LIMIT) or "a task"
            self._running[work_id] = BackgroundWork(work_id, title, time.time(), self.origin)

    def _end(self, work: BackgroundWork, *, in_prompt: bool) -> None:
        if in_prompt:
            # The model may report on it within this prompt, so a late turn is possible but not owed.
            self._ended_in_prompt = work
        elif len(self._unreported) < WORK_LIMIT:
            self._unreported.append(work)
            asyncio.get_running_loop().call_later(REPORT_WAIT, self._stop_waiting_for, work)

    def _stop_waiting_for(self, work: BackgroundWork) -> None:
        if work in self._unreported:
            self._unreported.remove(work)
            self.announce()

    def announce(self) -> None:
        if (work := (*self._unreported, *self._running.values())) != self.work:
            self.work = work
            self._publish(BackgroundChanged(work))
