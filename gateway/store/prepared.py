"""Statements that run for every message: built with Core like the rest, but compiled once and run on the driver.

Core spends about 80 µs on each execution, where SQLite needs 4.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ClauseElement, Connection
from sqlalchemy.exc import DBAPIError
from sqlalchemy.sql.compiler import SQLCompiler

from gateway.store.transaction import AGENT, NOW, Tx

Values = Mapping[str, Any]


class _Plan(NamedTuple):
    sql: str
    constants: Values
    items: Mapping[str, Sequence[str]]
    """The names of the parameters that stand for each list's items."""
    arrange: Callable[[Values], Any]


class Prepared:
    """Values and results are not converted, so this is not for JSON, and SQLite's booleans come back as numbers."""

    def __init__(self, statement: ClauseElement | Callable[[Connection], ClauseElement]) -> None:
        self._statement = statement
        self._plans: dict[tuple[object, ...], _Plan] = {}

    def run(self, tx: Tx, **values: Any) -> list[Any]:
        """Returns the rows as tuples. A list or tuple among the values is for an IN, and must be short."""
        lists = {name: _padded(value) for name, value in values.items() if isinstance(value, list | tuple)}
        plan = self._plan(tx.connection, lists)
        bound = {**plan.constants, AGENT.key: tx.agent, NOW.key: tx.now, **values}
        for name, items in lists.items():
            bound.update(zip(plan.items[name], items, strict=True))
        return send(tx.connection, plan.sql, plan.arrange(bound))

    def run_for_each(self, tx: Tx, rows: Sequence[Values]) -> None:
        """Each row has a value for every parameter."""
        plan = self._plan(tx.connection, {})
        send(tx.connection, plan.sql, map(plan.arrange, rows), many=True)

    def _plan(self, connection: Connection, lists: Mapping[str, Sequence[Any]]) -> _Plan:
        key = (connection.dialect.name, *((name, len(items)) for name, items in lists.items()))
        if key not in self._plans:
            statement = self._statement
            statement = statement if isinstance(statement, ClauseElement) else statement(connection)
            compiled = statement.compile(dialect=connection.dialect)
            assert isinstance(compiled, SQLCompiler)
            wanted = {name: None for name, parameter in compiled.binds.items() if parameter.required}
            state = compiled.construct_expanded_state({**wanted, **lists})
            constants = {name: value for name, value in state.parameters.items() if name not in wanted}
            self._plans[key] = _Plan(
                state.statement, constants, state.parameter_expansion, _arranger(state.positiontup)
            )
        return self._plans[key]


def send(connection: Connection, sql: str, parameters: Any, *, many: bool = False) -> list[Any]:
    """A failure is raised as Core would raise it, so that an outage is told from a bad statement alike."""
    if not connection.in_transaction():
        connection.begin()
    driver, dialect = connection.connection, connection.dialect
    try:
        cursor = driver.cursor()
        (cursor.executemany if many else cursor.execute)(sql, parameters)
        return list(cursor.fetchall()) if cursor.description else []
    except dialect.loaded_dbapi.Error as error:
        is_gone = dialect.is_disconnect(error, driver, None)
        if is_gone:
            connection.invalidate(error)
        raise DBAPIError.instance(
            sql, None, error, dialect.loaded_dbapi.Error, connection_invalidated=is_gone, dialect=dialect
        ) from None


def _padded(items: Sequence[Any]) -> Sequence[Any]:
    """Repeating the last item up to a power of two keeps the number of distinct statements small."""
    return [*items, *[items[-1]] * ((1 << (len(items) - 1).bit_length()) - len(items))] if items else items


def _arranger(names: Sequence[str] | None) -> Callable[[Values], Any]:
    if names is None:
        return dict
    return operator.itemgetter(*names) if len(names) > 1 else lambda values: [values[name] for name in names]
