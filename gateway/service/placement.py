"""Which replica should serve which agent. Every replica works this out alike, from the same census."""

from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from gateway.store.leases import Census


class Moves(NamedTuple):
    take: list[int]
    give: list[int]


def plan_moves(census: Census, me: str, *, held: Sequence[int], leaving: Collection[int] = ()) -> Moves:
    """`held` is in the order in which this replica would part with them. `leaving` are already on their way."""
    holders = {agent: replica for agent, replica in census.holders.items() if agent not in leaving}
    load = Counter(holders.values())

    def able(agent: int) -> list[str]:
        return [replica for replica, serves in census.serves.items() if agent in serves] or [me]

    def least_loaded(agent: int) -> str:
        return min(able(agent), key=lambda replica: (load[replica], replica))

    moves = Moves([], [])
    wanted = set[int]().union(*census.serves.values())
    for agent in sorted(wanted - holders.keys() - census.stopped):
        replica = least_loaded(agent)
        load[replica] += 1
        if replica == me and agent not in leaving:
            moves.take.append(agent)
    if max(load.values(), default=0) - min((load[replica] for replica in census.serves), default=0) < 2:
        return moves
    for agent in held:
        replica = least_loaded(agent)
        # A move cuts turns short, so none is made that another replica would have to make up for.
        if load[me] - load[replica] >= 2 and load[me] > fmean(load[each] for each in able(agent)):
            load[me] -= 1
            load[replica] += 1
            moves.give.append(agent)
    return moves
