"""How much work each agent has, read from indexes alone so that it stays cheap on a large store."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, func, select

from gateway.model.states import State
from gateway.store.schema import Delivery, agents, has_delivery, inbox, is_in, outbox

_mine = inbox.c.agent == agents.c.id
_unsent = (outbox.c.agent == agents.c.id, has_delivery(Delivery.PENDING))
_BACKLOGS = select(
    agents.c.id,
    select(func.min(inbox.c.aged_from)).where(_mine, is_in(State.QUEUED)).scalar_subquery(),
    select(func.count()).where(*_unsent).scalar_subquery(),
    select(func.min(outbox.c.added_at)).where(*_unsent).scalar_subquery(),
)
_COUNTS = {state: select(func.count()).where(_mine, is_in(state)).scalar_subquery() for state in State}


@dataclass(frozen=True, slots=True)
class Backlog:
    states: dict[State, int] = field(default_factory=lambda: dict.fromkeys(State, 0))
    """Every state that was asked for is present."""
    oldest_queued: float = 0.0
    """The time from which the oldest queued message has aged, or 0. A postponed guest's is in the future."""
    unsent: int = 0
    oldest_unsent: float = 0.0


def backlogs(connection: Connection, states: Sequence[State] = tuple(State)) -> dict[int, Backlog]:
    """For every agent that the store knows, by its id. Counting finished messages takes longer the more there are."""
    rows = connection.execute(_BACKLOGS.add_columns(*(_COUNTS[state] for state in states)))
    return {
        agent: Backlog(dict(zip(states, counts, strict=True)), queued or 0.0, unsent, added or 0.0)
        for agent, queued, unsent, added, *counts in rows
    }
