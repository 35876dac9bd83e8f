import asyncio
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from gateway.workers.capacity import WorkerCap


def full(*holders):
    cap = WorkerCap(len(holders))
    assert all(cap.take(agent) for agent in holders)
    return cap


def waiting(cap, agent):
    cap.wait(agent, granted := asyncio.Event())
    return granted


def test_a_free_place_goes_to_the_waiting_agent_that_has_fewest():
    cap = full("greedy", "greedy")
    greedy, modest = waiting(cap, "greedy"), waiting(cap, "modest")
    cap.release("greedy")

    assert (greedy.is_set(), modest.is_set()) == (False, True)
    assert (cap.take("greedy"), cap.take("modest")) == (False, True)


def test_among_equals_the_first_to_wait_wins_however_often_it_asks():
    cap = full("holder")
    first, second = waiting(cap, "first"), waiting(cap, "second")
    cap.wait("first", first)
    cap.release("holder")
    assert (first.is_set(), second.is_set()) == (True, False)


def test_a_place_that_is_no_longer_wanted_is_passed_on():
    cap = full("holder")
    _, second = waiting(cap, "first"), waiting(cap, "second")
    cap.release("holder")
    cap.stop_waiting("first")
    assert second.is_set()
    assert cap.take("second")


def test_a_busy_worker_gives_way_only_to_an_agent_with_fewer_and_an_idle_one_to_any():
    cap = full("a", "b", "c", "c")
    waiting(cap, "b")
    assert [cap.should_give_way(agent, idle=False) for agent in "abc"] == [False, False, True]
    assert [cap.should_give_way(agent, idle=True) for agent in "abc"] == [True, False, True]

    cap.leaving = 1
    assert not cap.should_give_way("c", idle=True)


STEPS = st.lists(st.tuples(st.sampled_from(["take", "release", "wait", "give up"]), st.sampled_from("abcd")))


@given(st.integers(1, 3), STEPS.map(lambda steps: steps * 3))
def test_the_cap_is_never_exceeded_and_no_place_is_lost(limit, steps):
    cap, held = WorkerCap(limit), Counter()
    for step, agent in steps:
        if step == "take":
            held[agent] += cap.take(agent)
        elif step == "wait":
            waiting(cap, agent)
        elif step == "give up":
            cap.stop_waiting(agent)
        elif held[agent]:
            held[agent] -= 1
            cap.release(agent)
        assert held.total() <= limit

    for agent in "abcd":
        cap.stop_waiting(agent)
    assert sum(cap.take("newcomer") for _ in range(limit + 1)) == limit - held.total()
