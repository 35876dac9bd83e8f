"""Writes the reference tables of the configuration page."""

import sys
from pathlib import Path

from gateway.config.catalogue import SECTIONS, Setting, forms

MARKER = "<!-- Generated from here on by: python -m gateway.config.reference docs/configuration.md -->"


def with_fresh_tables(page: str) -> str:
    lines = [page.partition(MARKER)[0] + MARKER]
    for section, settings in SECTIONS.items():
        lines += ["", f"### {section}", "", "| Variable and flag | Default | Meaning |", "|---|---|---|"]
        lines += [_row(form) for setting in settings for form in forms(setting)]
    return "\n".join(lines) + "\n"


def _row(setting: Setting) -> str:
    names = f"`{setting.variable}`" + (f"<br>`{setting.flag}`" if setting.has_flag else "")
    default = setting.default_means or (f"`{setting.default}`" if setting.default else "none")
    aliases = "".join(f" Also read as `{alias}`." for alias in setting.aliases)
    return f"| {names} | {default} | {setting.description}{aliases} |"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_fresh_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
