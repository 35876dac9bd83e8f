"""What each button does. An action takes its form's fields, and returns a sentence that says what it did."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from multidict import MultiDict
from sqlalchemy import Connection

from gateway.admin import choosing, controls, dead_letters, schedules
from gateway.admin.errors import BadRequest

Form = MultiDict[str]
Action = Callable[[Connection, Form], str]


def _control(
    change: Callable[[Connection, str | None], controls.Results], store: Connection, form: Form
) -> str:
    if ("agent" in form) == ("all" in form):
        raise BadRequest("Choose an agent.")
    results = change(store, form.get("agent"))
    is_idle = not all(result["served"] for result in results)
    return controls.confirmation(results) + " An agent that is not running follows when it starts." * is_idle


def _cancel(store: Connection, form: Form) -> str:
    return _control(partial(controls.cancel, turn=form.get("turn")), store, form)


def _on_letters(verb: str, change: Callable[..., list[dict[str, Any]]], store: Connection, form: Form) -> str:
    if "all" in form:
        letters = dead_letters.find(store, agent=form.get("agent"), reason=form.get("reason"))
        # The button names a number. Letters that have come since are the newest, and nobody has seen them.
        if re.fullmatch("[0-9]{1,9}", form["all"]):
            letters = letters[: int(form["all"])]
    elif "id" in form:
        letters = dead_letters.with_ids(store, form.getall("id"))
    else:
        return "No dead letter was selected, so nothing was changed."
    return dead_letters.confirmation(verb, change(store, letters))


def _unschedule(store: Connection, form: Form) -> str:
    prefix = choosing.id_prefix(form.get("id", ""))
    return schedules.confirmation(schedules.cancel(store, prefix, agent=form.get("agent")))


ACTIONS: dict[str, Action] = {
    "/pause": partial(_control, controls.pause),
    "/resume": partial(_control, controls.resume),
    "/cancel": _cancel,
    "/unschedule": _unschedule,
    "/replay": partial(_on_letters, "Replayed", dead_letters.replay),
    "/drop": partial(_on_letters, "Dropped", dead_letters.drop),
}
