"""What `enroll` and `doctor` find, and printing it as they go."""

import sys
import textwrap
from dataclasses import dataclass
from enum import StrEnum

from gateway.cli.output import print_text

_WIDTH = 110
_MARGIN = " " * 23


class Level(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "FAILED"


@dataclass(frozen=True, slots=True)
class Finding:
    level: Level
    topic: str
    text: str
    fix: str = ""


class CheckFailed(Exception):
    """A failure that makes the remaining steps pointless."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.text} {finding.fix}")
        self.finding = finding


def ok(topic: str, text: str) -> Finding:
    return Finding(Level.OK, topic, text)


def warning(topic: str, text: str, fix: str = "") -> Finding:
    return Finding(Level.WARNING, topic, text, fix)


def failed(topic: str, text: str, fix: str = "") -> Finding:
    return Finding(Level.FAILED, topic, text, fix)


class Checklist:
    def __init__(self) -> None:
        self.failures = 0

    def report(self, finding: Finding) -> None:
        self.failures += finding.level is Level.FAILED
        paragraphs = [finding.text, *(f"Fix: {finding.fix}".split("\n") if finding.fix else ())]
        lines = [line for paragraph in paragraphs for line in _wrap(paragraph)]
        print_text(f"  {finding.level:<8} {finding.topic:<12}" + f"\n{_MARGIN}".join(lines))
        sys.stdout.flush()


def _wrap(text: str) -> list[str]:
    # Keys and paths stay whole so that they can be copied, and piped output so that it can be searched.
    width = _WIDTH - len(_MARGIN) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
