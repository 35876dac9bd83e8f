"""Whether what a soak sampled has stopped growing."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bench.results import Check, Figure

Sample = Mapping[str, float]

_FEWEST_SAMPLES = 12


class Allowance(NamedTuple):
    """Growth that counts as flat: the greater of a share and an amount."""

    unit: str
    share: float
    amount: float


ALLOWANCES = {
    "memory": Allowance("MiB", 0.02, 0),
    "descriptors": Allowance("fds", 0, 3),
    "tasks": Allowance("tasks", 0, 5),
    # Refusals outnumber all else, and would hide any other row that is never removed.
    "refusals": Allowance("rows", 0.02, 0),
    "other rows": Allowance("rows", 0.15, 0),
    "store and its log": Allowance("MiB", 0.05, 0),
}


def judge(samples: Sequence[Sample], *, plateau: float) -> tuple[list[Figure], list[Check]]:
    """Compare the medians of the first and last thirds of what was sampled from `plateau` seconds on."""
    late = [sample for sample in samples if sample["seconds"] >= plateau]
    if len(late) < _FEWEST_SAMPLES:
        return [Figure(name, each.unit, [s[name] for s in samples]) for name, each in ALLOWANCES.items()], []
    third = len(late) // 3
    figures, checks = [], []
    for name, (unit, share, amount) in ALLOWANCES.items():
        first, last = ([sample[name] for sample in part] for part in (late[:third], late[-third:]))
        figures += [Figure(f"{name}, first third", unit, first), Figure(f"{name}, last third", unit, last)]
        start = statistics.median(first)
        checks.append(
            Check(f"growth of {name}", statistics.median(last) - start, max(share * start, amount), unit)
        )
    return figures, checks
