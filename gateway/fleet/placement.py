"""Which replica should serve which agent. Every replica works this out alike, from the same census."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from gateway.store.leases import Census


class Moves(NamedTuple):
    take: list[int]
    give: list[int]


def plan_moves(census: Census, me: str, *, held: Sequence[int], leaving: Collection[int] = ()) -> Moves:
    """`held` is in the order in which this replica would part with them. `leaving` are already on their way."""
    holders = {agent: replica for agent, replica in census.holders.items() if agent not in leaving}
    load = Counter(holders.values())

    def least_loaded(agent: int) -> str:
        able = (replica for replica, serves in census.serves.items() if agent in serves)
        return min(able, key=lambda replica: (load[replica], replica), default=me)

    moves = Moves([], [])
    wanted = set[int]().union(*census.serves.values())
    for agent in sorted(wanted - holders.keys() - census.stopped):
        replica = least_loaded(agent)
        load[replica] += 1
        if replica == me and agent not in leaving:
            moves.take.append(agent)
    for agent in held:
        replica = least_loaded(agent)
        if load[me] - load[replica] >= 2:
            load[me] -= 1
            load[replica] += 1
            moves.give.append(agent)
    return moves
