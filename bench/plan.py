"""What one run was asked to do."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

GATEWAY, BUZZ_ACP, FLOOR = "buzz-gateway", "buzz-acp", "floor"


@dataclass(frozen=True)
class Plan:
    scratch: Path
    rounds: int = 3
    quick: bool = False
    buzz_acp: Path | None = None

    @property
    def programs(self) -> list[str]:
        return [GATEWAY, BUZZ_ACP] if self.buzz_acp else [GATEWAY]

    def size(self, full: int, *, quick: int) -> int:
        return quick if self.quick else full

    def alternating(self, cases: Sequence[T], *, times: int = 1) -> Iterator[T]:
        """Each case once a round, starting one further on each time, so that none always goes first."""
        for number in range(self.rounds * times):
            first = number % len(cases)
            yield from (*cases[first:], *cases[:first])

    async def compare(self, cases: Sequence[T], trial: Callable[[T], Awaitable[R]]) -> dict[T, list[R]]:
        """What the trial found for each case, in alternating rounds."""
        found: dict[T, list[R]] = {case: [] for case in cases}
        for case in self.alternating(cases):
            found[case].append(await trial(case))
        return found
