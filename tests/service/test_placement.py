from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.service.placement import plan_moves
from gateway.store.leases import Census

AGENTS = frozenset(range(12))
REPLICAS = st.sampled_from("abcd")


def settle(serves, holders, stopped=frozenset()):
    """Replicas tick in turn until none moves. Returns who holds what then, and how many were handed over."""
    holders = {agent: replica for agent, replica in holders.items() if agent in serves.get(replica, ())}
    given_up = 0
    for _ in range(30):
        is_still = True
        for me in serves:
            held = [agent for agent, replica in holders.items() if replica == me]
            take, give = plan_moves(Census(serves, holders, {}, stopped), me, held=held)
            assert not holders.keys() & set(take)
            holders = {agent: at for agent, at in holders.items() if agent not in give} | dict.fromkeys(
                take, me
            )
            given_up += len(give)
            is_still &= not (take or give)
        if is_still:
            return holders, given_up
    raise AssertionError("the agents never come to rest")


@given(st.sets(REPLICAS, min_size=1), st.dictionaries(st.sampled_from(sorted(AGENTS)), REPLICAS))
def test_agents_spread_evenly_from_any_start(replicas, holders):
    settled, _ = settle(dict.fromkeys(sorted(replicas), AGENTS), holders)
    loads = [Counter(settled.values())[replica] for replica in replicas]
    assert settled.keys() == AGENTS
    assert max(loads) - min(loads) <= 1


@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_replicas_with_different_files_come_to_rest_with_each_agent_where_it_is_known(chance):
    serves = {name: frozenset(chance.sample(sorted(AGENTS), chance.randint(0, 12))) for name in "abcd"}
    settled, _ = settle(serves, {agent: chance.choice("abcd") for agent in AGENTS})
    assert settled.keys() == frozenset().union(*serves.values())
    assert all(agent in serves[replica] for agent, replica in settled.items())


def test_a_new_replica_costs_no_more_moves_than_its_share():
    holders = {agent: "ab"[agent % 2] for agent in AGENTS}
    assert settle(dict.fromkeys("abc", AGENTS), holders)[1] == 4


def test_nobody_takes_a_stopped_agent():
    assert settle(dict.fromkeys("ab", AGENTS), {}, frozenset({3}))[0].keys() == AGENTS - {3}


def test_agents_that_are_already_leaving_count_as_gone():
    census = Census(dict.fromkeys("ab", frozenset(range(4))), dict.fromkeys(range(4), "a"), {}, frozenset())
    assert plan_moves(census, "a", held=[3, 2, 1, 0]).give == [3, 2]
    assert plan_moves(census, "a", held=[1, 0], leaving=[3, 2]) == ([], [])
