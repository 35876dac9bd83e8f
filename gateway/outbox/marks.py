"""Which notices are given once, what makes them due again, and what else must not be repeated."""

from collections.abc import Sequence

from gateway.model.budget import DAY_SECONDS, Budget
from gateway.model.reasons import Dead, Wait
from gateway.model.text import one_line
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.store import marks
from gateway.store.transaction import Tx

_QUIET_SECONDS = 900
_FORGET_SECONDS = 30 * DAY_SECONDS
MAX_TOLD_REFUSED = 20
_UNTIL_FIXED = (Dead.AUTH, Dead.MODEL, Dead.SETUP)


def is_first_dead_letter(tx: Tx, reason: Dead, where: str) -> bool:
    """These causes kill every message in turn, and a notice for each would flood the channel."""
    if reason not in (*_UNTIL_FIXED, Dead.EXPIRED, Dead.OVERFLOW):
        return True
    return marks.first_time(tx, f"dead:{reason}:{where}", until=tx.now + _QUIET_SECONDS)


def end_outage(tx: Tx) -> None:
    marks.clear(tx, *(f"dead:{reason}:" for reason in _UNTIL_FIXED))


def is_first_of_wait(tx: Tx, wait: Wait, channel: ChannelId) -> bool:
    return marks.first_time(tx, f"wait:{wait}:{channel}")


def end_waits(tx: Tx) -> None:
    marks.clear(tx, "wait:")


def is_first_over_budget(tx: Tx, budget: Budget, channel: ChannelId) -> bool:
    return marks.first_time(tx, f"spent:{budget.key}:{channel}", until=budget.ends(tx.now))


def is_first_near_budget(tx: Tx, budget: Budget) -> bool:
    return marks.first_time(tx, f"nearly:{budget.key}", until=budget.ends(tx.now))


def lift_for_owner(tx: Tx, budget: Budget) -> None:
    marks.first_time(tx, f"lifted:{budget.key}", until=budget.ends(tx.now))


def is_lifted(tx: Tx, budget: Budget) -> bool:
    return marks.is_set(tx, f"lifted:{budget.key}")


def may_tell_refused(tx: Tx, author: Pubkey) -> bool:
    """Each person once in a day, and only so many: keys are free to make, and every notice costs a request."""
    has_room = marks.count(tx, "refused:") < MAX_TOLD_REFUSED
    return has_room and marks.first_time(tx, f"refused:{author}", until=tx.now + DAY_SECONDS)


def is_first_of_loop(tx: Tx, channel: ChannelId) -> bool:
    return marks.first_time(tx, f"loop:{channel}")


def end_loop(tx: Tx, channel: ChannelId) -> None:
    marks.clear(tx, f"loop:{channel}")


def is_first_on_fallback(tx: Tx, login: str, channel: ChannelId, place: str) -> bool:
    return marks.first_time(tx, f"fallback:{login}:{channel}:{place}", until=tx.now + _FORGET_SECONDS)


def end_fallback(tx: Tx) -> None:
    marks.clear(tx, "fallback:")


def is_first_without_model(tx: Tx, model: str, channel: ChannelId) -> bool:
    return marks.first_time(tx, f"model:{channel}:{one_line(model, 100)}", until=tx.now + _FORGET_SECONDS)


def note_images_refused(tx: Tx, messages: Sequence[EventId]) -> None:
    for each in messages:
        marks.first_time(tx, f"images:{each}", until=tx.now + _FORGET_SECONDS)


def were_images_refused(tx: Tx, messages: Sequence[EventId]) -> bool:
    return any(marks.is_set(tx, f"images:{each}") for each in messages)


def is_first_end_of_chain(tx: Tx, schedule: str) -> bool:
    return marks.first_time(tx, f"chain:{schedule}", until=tx.now + _FORGET_SECONDS)
