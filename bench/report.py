"""Results as a Markdown table, as JSON and as a chart."""

import json
import os
import platform
from collections.abc import Mapping
from dataclasses import asdict
from html import escape
from pathlib import Path

from bench.plan import BUZZ_ACP, FLOOR, GATEWAY
from bench.results import Check, Figure, Row

Results = Mapping[str, Row]

FOLDER = Path("dist/bench")

_WIDTH, _BARS_AT, _LONGEST_BAR, _LINE = 920, 370, 380, 20
_COLOURS = {GATEWAY: "#2563eb", BUZZ_ACP: "#d97706", FLOOR: "#9ca3af"}


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def machine() -> str:
    return f"{os.cpu_count()} cores, Python {platform.python_version()}, load {os.getloadavg()[1]:.1f}"


def _amount(value: float, unit: str) -> str:
    return f"{number(value)}{unit}" if unit in ("×", "%", "") else f"{number(value)} {unit}"


def _figure(figure: Figure) -> str:
    low, high = number(min(figure.samples)), number(max(figure.samples))
    spread = f" ({low} to {high})" if len(figure.samples) > 1 else ""
    return f"{figure.label}: {_amount(figure.median, figure.unit)}{spread}"


def _check(check: Check) -> str:
    found, limit = _amount(check.value, check.unit), _amount(check.limit, check.unit)
    return f"{check.label}: {found}, at most {limit}{'' if check.is_met else ' (missed)'}"


def as_text(row: Row) -> str:
    lines = [*filter(None, [row.failure]), *map(_figure, row.figures), *map(_check, row.checks)]
    return "\n    ".join([f"{row.title}: {row.verdict}", *lines])


def as_markdown(results: Results, setting: str) -> str:
    lines = [setting, "", "| Measure | Median (least to most) | Target | Result |", "|---|---|---|---|"]
    for row in results.values():
        found = row.failure or "<br>".join(map(_figure, row.figures))
        cells = (row.title, found, "<br>".join(map(_check, row.checks)), row.verdict)
        lines.append(f"| {' | '.join(' '.join(cell.split()).replace('|', '&#124;') for cell in cells)} |")
    notes = [f"- **{name}:** {' '.join(row.notes)}" for name, row in results.items() if row.notes]
    return "\n".join([*lines, "", *notes, ""])


def as_json(results: Results, setting: str) -> str:
    rows = {
        name: asdict(row)
        | {
            "verdict": row.verdict,
            "figures": [asdict(figure) | {"median": figure.median} for figure in row.figures],
            "checks": [asdict(check) | {"met": check.is_met} for check in row.checks],
        }
        for name, row in results.items()
    }
    return json.dumps({"setting": setting, "rows": rows}, indent=1, ensure_ascii=False) + "\n"


def as_svg(results: Results) -> str:
    """A bar is a median and its whisker the range. A row's figures of one unit share a scale from zero."""
    shapes, y = [], 0
    for row in results.values():
        y += _LINE * 3 // 2
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{escape(row.title)}: {row.verdict}</text>')
        for figure in row.figures:
            y += _LINE
            most = max(max(each.samples) for each in row.figures if each.unit == figure.unit)
            shapes += _bar(figure, y, _LONGEST_BAR / most if most else 0)
    size = f'viewBox="0 0 {_WIDTH} {y + _LINE}" font-family="sans-serif" font-size="13"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}><rect width="100%" height="100%" fill="white"/>'
    )
    return "\n".join([opening, *shapes, "</svg>", ""])


def _bar(figure: Figure, y: int, scale: float) -> list[str]:
    colour = next((_COLOURS[name] for name in _COLOURS if figure.label.startswith(name)), "#64748b")
    low, high = (_BARS_AT + pick(figure.samples) * scale for pick in (min, max))
    return [
        f'<text x="{_BARS_AT - 8}" y="{y}" text-anchor="end">{escape(figure.label)}</text>',
        f'<rect x="{_BARS_AT}" y="{y - 11}" width="{figure.median * scale:.1f}" height="13" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="black"/>',
        f'<text x="{high + 8:.1f}" y="{y}">{escape(_amount(figure.median, figure.unit))}</text>',
    ]


def write(folder: Path, name: str, results: Results, setting: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    forms = {"md": as_markdown(results, setting), "json": as_json(results, setting), "svg": as_svg(results)}
    for suffix, text in forms.items():
        (folder / f"{name}.{suffix}").write_text(text, encoding="utf-8")
