"""The problems and warnings that loading the settings finds, with secrets masked."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

from gateway.model.screen import MASK
from gateway.model.text import one_line

NSEC = re.compile(r"nsec1[a-z0-9]{20,}", re.IGNORECASE)
_LONG_HEX = re.compile(r"[0-9a-f]{48,}", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^:/\s]*:)\S+(?=@)")


def without_passwords(text: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{MASK}", text)


def redact(text: str) -> str:
    """Mask whatever might be a secret. A key pasted into the wrong setting would otherwise be echoed."""
    return without_passwords(_LONG_HEX.sub(MASK, NSEC.sub(MASK, text)))


def quoted(value: str) -> str:
    return f'"{one_line(redact(value), 60)}"'


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing if no known word is close."""
    matches = get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


class ConfigError(Exception):
    """Every problem, one to a line. The warnings follow, since a misspelt name is often the cause."""

    def __init__(self, problems: Iterable[str], warnings: Iterable[str] = ()) -> None:
        self.problems = tuple(problems)
        self.warnings = tuple(warnings)
        super().__init__("\n".join((*self.problems, *self.warnings)))


@dataclass
class Report:
    """Collects findings, so that one run shows them all."""

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def problem(self, message: str) -> None:
        if (message := redact(message)) not in self.problems:
            self.problems.append(message)

    def warn(self, message: str) -> None:
        """A warning names no file or line, so that `check --json` is the same for equivalent files."""
        if (message := redact(message)) not in self.warnings:
            self.warnings.append(message)

    def raise_problems(self) -> None:
        if self.problems:
            raise ConfigError(self.problems, sorted(self.warnings))
