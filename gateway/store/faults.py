"""The programs of an agent that are failing: a dead login, an unknown model, an outage."""

from typing import NamedTuple

from sqlalchemy import bindparam, delete, select, update

from gateway.model.changes import FaultsChanged
from gateway.store.prepared import Prepared
from gateway.store.schema import faults
from gateway.store.transaction import AGENT, Tx

OUTAGE = "outage"
"""The kind of an overload or a network failure. The others are a `FailureKind`."""


class Fault(NamedTuple):
    kind: str
    error: str
    at: float
    avoid_until: float


_mine = faults.c.agent == AGENT
_LOAD = Prepared(select(faults.c.login, *(faults.c[name] for name in Fault._fields)).where(_mine))
_CLEAR = Prepared(delete(faults).where(_mine, faults.c.login == bindparam("login")).returning(faults.c.login))


def load(tx: Tx) -> dict[str, Fault]:
    """By login."""
    return {login: Fault(*values) for login, *values in _LOAD.run(tx)}


def record(tx: Tx, login: str, fault: Fault) -> None:
    tx.put(faults, {"login": login, **fault._asdict()})
    tx.announce(FaultsChanged())


def clear(tx: Tx, login: str) -> None:
    if _CLEAR.run(tx, login=login):
        tx.announce(FaultsChanged())


def avoid(tx: Tx, login: str, *, until: float) -> None:
    """Change how long a program is avoided. One that has never been avoided is left as it is."""
    was_avoided = (_mine, faults.c.login == login, faults.c.avoid_until > 0)
    tx.execute(update(faults).where(*was_avoided).values(avoid_until=until))
