"""Printing. Whatever a text holds is shown as text: never as markup, never as a terminal's escape."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NoReturn

from gateway.model.text import printable

FAILED = 1
WRONG_USAGE = 2

# The start of a cell that a spreadsheet would run as a formula. An apostrophe there makes it text.
_FORMULA = re.compile(r"^(?=\s*[-=+@－＝＋＠])")


def print_text(text: str = "") -> None:
    print(printable(text))


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_json_array(items: Iterable[object]) -> None:
    """One item on each line, so that a long array is never held in memory."""
    separator = "["
    for item in items:
        print(f"{separator}\n  {json.dumps(item)}", end="")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def print_csv(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """A cell of None is left empty. Text is quoted, since some spreadsheets also split at a semicolon."""
    print(",".join(columns))
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    for row in rows:
        writer.writerow(_FORMULA.sub("'", printable(cell)) if isinstance(cell, str) else cell for cell in row)


def print_columns(rows: Sequence[Sequence[object]]) -> None:
    """One line for each row. Rich's tables cost more to import and to fill than the store's commands take in all."""
    cells = [[printable(" ".join(str(cell).split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    """A cell of None is left blank."""
    from rich.console import Console  # Slow to import, and `--json` does without it.
    from rich.table import Table
    from rich.text import Text

    # A pipe has no width, and an id that is folded in two cannot be searched for.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    table = Table(box=None, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text("" if cell is None else printable(str(cell))) for cell in row))
    with console.capture() as captured:
        if title:
            console.print(Text(printable(title), style="bold underline"))
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().split("\n")), end="")


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def fail(message: str, code: int = FAILED) -> NoReturn:
    print_error(message)
    raise SystemExit(code)
