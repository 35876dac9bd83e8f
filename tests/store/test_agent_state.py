"""What is kept about an agent as a whole, its channels and its conversations."""

from gateway.model.budget import DAY_SECONDS, days_of
from gateway.model.channel import Channel, ChannelType
from gateway.model.states import State
from gateway.store import channels, charges, conversations, reports, roster, spending
from gateway.store.conversations import SavedSession
from gateway.store.spending import Spent
from tests.store.bench import START, Bench, entry, held


def test_a_later_start_keeps_the_floor_unless_it_is_in_the_future(store):
    assert store.direct(roster.register, store.pubkey, "renamed", started_at=START + 99) == store.agent
    assert store(roster.load).floor == START

    store.direct(roster.register, store.pubkey, "renamed", started_at=START - 99)

    assert store(roster.load).floor == START - 99


def test_backlogs_cover_every_agent_and_state(store):
    idle = Bench(store.engine, "bob")
    store.add(held())
    store.now += 5
    store.add(entry(), entry())

    found = store.direct(reports.backlogs)

    assert found[idle.agent] == reports.Backlog()
    assert found[store.agent].states == dict.fromkeys(State, 0) | {State.HELD: 1, State.QUEUED: 2}
    assert found[store.agent].oldest_queued == START + 5


def test_saving_a_channel_again_keeps_its_cursor(store):
    renamed = Channel("c", ChannelType.DM, name="a\0b", about="x" * 10**5, roles={"key": "bot"})
    store(channels.save, [Channel("c"), Channel("gone")], {"c": 1, "gone": 1})
    store(channels.mark_complete, ["c"], 2.5)
    store(channels.save, [renamed], {"c": 9})
    store(channels.forget, ["gone"])

    assert store(channels.load) == [channels.StoredChannel(renamed, 2.5, 0)]


def test_a_run_of_agent_turns_is_ended_only_by_a_person_who_spoke_since(store):
    store(channels.save, [Channel("c")], {"c": 1})
    for _ in range(2):
        store(channels.count_agent_turn, "c")

    assert not store(channels.hear_person, "c", at=START - 1, certainly_new=False)
    assert store(channels.agent_turns, "c") == 2
    assert store(channels.hear_person, "c", at=START + 1, certainly_new=False)
    assert store(channels.agent_turns, "c") == 0


def test_sessions_and_threads_are_kept_until_forgotten(store):
    for turns in (1, 2):
        store(conversations.save_session, "main", SavedSession("id", "setup", turns))
        store(conversations.follow_thread, "root")
        store.now += 1

    assert store(conversations.saved_session, "main") == SavedSession("id", "setup", 2)
    assert {root: each.since for root, each in store(conversations.followed, ["root", "other"]).items()} == {
        "root": START
    }
    store(conversations.forget_session, "main")
    assert store(conversations.saved_session, "main") is None


def test_spending_adds_up_by_day_channel_and_person(store):
    for spent, askers in ((Spent(1, 2**40, 0.25), ["ann"]), (Spent(1, 2**40, 0.5), ["ann", "ben", "ben"])):
        store(spending.add, spent)
        store(charges.add, spent, "here", askers, is_cost_known=True)
    store(charges.add, Spent(1), "there", ["ben"], is_cost_known=False)
    month = days_of("monthly", store.now)

    assert (
        store(spending.total, days_of("daily", store.now))
        == store(charges.used, month, "here", None)
        == (2, 2**41, 0.75)
    )
    assert store(charges.used, month, None, "ben") == (1.5, 2**39, 0.25)
    assert store(charges.used, month, "there", "ben") == (1, 0, 0)
    store.now += DAY_SECONDS
    assert (store(spending.total, days_of("daily", store.now)), store(spending.total, month).turns) == (
        Spent(),
        2,
    )


def test_one_agent_probes_a_shared_login_when_its_wait_is_over(store):
    other = Bench(store.engine, "bob")
    store(spending.limit_login, "login", until=START + 10)
    assert not store(spending.claim_probe, "login", seconds=60)

    store.now = other.now = START + 10

    assert [each(spending.claim_probe, "login", seconds=60) for each in (other, store)] == [True, False]
    assert store(spending.limited_until, ["login"]) == {"login": START + 70}
    other(spending.lift_limit, "login")
    assert store.direct(roster.news, []) == ([], {})
