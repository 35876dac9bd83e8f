"""What a check found, and what to do about it."""

from dataclasses import dataclass
from enum import StrEnum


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


class Trouble(Exception):
    """A failure after which nothing more can be tried."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.text} {finding.fix}")
        self.finding = finding


def ok(topic: str, text: str) -> Finding:
    return Finding(Level.OK, topic, text)


def warning(topic: str, text: str, fix: str = "") -> Finding:
    return Finding(Level.WARNING, topic, text, fix)


def failed(topic: str, text: str, fix: str = "") -> Finding:
    return Finding(Level.FAILED, topic, text, fix)
