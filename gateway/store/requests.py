"""What a command asks of the process that serves an agent, for the part that only that process can do."""

from sqlalchemy import delete, select

from gateway.store import roster
from gateway.store.marks import first_time
from gateway.store.schema import marks
from gateway.store.transaction import AGENT, Tx

RESUME = "resume"
"""Any other request is the id of a turn to stop."""

_PREFIX = "request:"
_KEEP_SECONDS = 3600
_open = (marks.c.agent == AGENT, marks.c.name.startswith(_PREFIX))


def add(tx: Tx, request: str) -> None:
    first_time(tx, _PREFIX + request, until=tx.now + _KEEP_SECONDS)
    roster.change(tx, nudged=True)


def take(tx: Tx) -> list[str]:
    if found := tx.execute(select(marks.c.name, marks.c.until).where(*_open)).all():
        tx.execute(delete(marks).where(*_open, marks.c.name.in_([name for name, _ in found])))
    return [name.removeprefix(_PREFIX) for name, until in found if until > tx.now]
