"""What a row of the benchmark found, and whether that meets its target."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


class NoWork(Exception):
    """A program did not do what was to be measured, so there is no figure."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise NoWork(problem)


def percentile(samples: Sequence[float], rank: int) -> float:
    """By nearest rank. There must be enough samples for one to lie above it."""
    require(len(samples) * (100 - rank) >= 100, f"{len(samples)} samples are too few for a p{rank}")
    return sorted(samples)[math.ceil(len(samples) * rank / 100) - 1]


@dataclass(frozen=True)
class Figure:
    label: str
    unit: str
    samples: Sequence[float]
    """One for each round."""

    def __post_init__(self) -> None:
        require(self.samples, f"nothing was measured for {self.label}")

    @property
    def median(self) -> float:
        return statistics.median(self.samples)


@dataclass(frozen=True)
class Check:
    label: str
    value: float
    limit: float
    unit: str = "×"

    @classmethod
    def ratio(cls, label: str, figure: Figure, base: Figure, limit: float) -> "Check":
        return cls(label, figure.median / base.median, limit)

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit


@dataclass(frozen=True)
class Row:
    title: str
    figures: Sequence[Figure] = ()
    checks: Sequence[Check] = ()
    notes: Sequence[str] = field(default_factory=list)
    failure: str | None = None

    @property
    def verdict(self) -> str:
        if self.failure:
            return "FAILED"
        if not self.checks:
            return "not judged"
        return "met" if all(check.is_met for check in self.checks) else "missed"
