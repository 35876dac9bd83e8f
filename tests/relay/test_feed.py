"""One channel's trouble, or their number, keeps no message of another from the agent."""

import asyncio
import contextlib
import time

import pytest
from structlog.testing import capture_logs

from gateway.model.channel import ChannelType
from gateway.nostr import kinds
from gateway.nostr.event import sign_event
from gateway.nostr.identity import Identity
from gateway.relay import budget, feed, history
from gateway.relay.address import RelayAddress
from gateway.relay.bridge import open_http_session
from gateway.relay.client import Relay
from tests.support.people import AGENT, OWNER
from tests.support.waiting import until


class Memory:
    """The feed's sink, channel store and listener."""

    def __init__(self):
        self.channels, self.cursors, self.taken, self.missed = {}, {}, set(), 0
        self.floor = self.listed_at = int(time.time())

    def filters_for(self, channel):
        return [{"kinds": [kind], "#p": [AGENT.pubkey]} for kind in (9, 40003, 45001, 45003)]

    async def take(self, event):
        self.taken.add(event.id)

    async def take_stored(self, events):
        new = [event for event in events if event.id not in self.taken]
        self.taken.update(event.id for event in new)
        return new

    def complete_until(self, channel):
        return self.cursors[channel]

    async def set_channels(self, current, *, at):
        self.cursors = {channel: self.cursors.get(channel, self.listed_at) for channel in current}
        self.channels.clear()
        self.channels.update(current)
        self.listed_at = at or self.listed_at

    async def lower_floor(self, floor):
        self.floor = floor

    async def mark_complete(self, ids, *, at):
        self.cursors.update(dict.fromkeys(ids, at))

    async def connected(self):
        pass

    def subscribed(self):
        pass

    def went_deaf(self, missed):
        self.missed += missed

    async def sees(self, event):
        await until(lambda: event.id in self.taken)


@pytest.fixture
def memory(monkeypatch):
    monkeypatch.setitem(budget._SHARES, budget.Lane.CATCH_UP, (10_000, 20_000))
    monkeypatch.setattr(feed, "_IN_FLIGHT_SECONDS", 0.05)
    return Memory()


@pytest.fixture
def running(relay, memory):
    @contextlib.asynccontextmanager
    async def run(*, ready=True):
        async with open_http_session() as http, asyncio.TaskGroup() as group:
            client = Relay(http, RelayAddress(relay.url), Identity(AGENT))
            started = feed.Feed(
                client, memory, memory, memory, feed.FeedPlan(memory.floor, 600, OWNER.pubkey)
            )
            task = group.create_task(started.run())
            if ready:
                await until(lambda: started.problem is None, timeout=60)
            yield started
            task.cancel()

    return run


def channels(relay, count, **options):
    return [relay.create_channel(owner=OWNER, bots=[AGENT], name=f"c{n}", **options) for n in range(count)]


async def compared(running_feed, relay):
    """Returns once the feed has begun two more passes, so that a whole one lies between."""
    for _ in range(2):
        seen = len(relay.requests)
        running_feed.refresh()
        await relay.until(lambda: any("39002], '#p'" in str(each.body) for each in relay.requests[seen:]))  # noqa: B023


@pytest.mark.parametrize("tags", [["#h"], ["#h", "#d"]])
async def test_channels_whose_queries_fail_hold_up_no_other_and_are_named(chat, relay, memory, running, tags):
    bad, *others = channels(relay, 40)
    async with running():
        pass
    fault = relay.faults.on_query(lambda query: any(bad in query.get(tag, ()) for tag in tags), status=500)
    stuck, missed = chat.say(channel=bad), [chat.say(channel=each) for each in others]

    async with running() as following:
        assert memory.taken == {event.id for event in missed}
        assert [f"#c0 ({bad})" in warning for warning in following.warnings] == [True]
        await memory.sees(chat.say(channel=bad))

        fault.release()
        following.refresh()
        await memory.sees(stuck)
        await until(lambda: not following.warnings)


async def test_a_new_dm_takes_two_requests_and_waits_for_no_pass_over_the_others(
    chat, relay, memory, running
):
    async with running() as following:
        hanging = relay.faults.on_query(lambda query: chat.channel in query.get("#h", ()), hang=True)
        following.refresh()
        await hanging.reached()
        before = len(relay.requests)

        dm = relay.open_dm(OWNER, AGENT)
        await memory.sees(chat.say(channel=dm))

        assert (len(relay.requests) - before, memory.channels[dm].type) == (2, ChannelType.DM)
        await relay.subscribed(AGENT, dm)
    assert memory.missed == 0


async def test_a_long_pass_leaves_requests_for_a_new_dm(chat, relay, memory, running, monkeypatch):
    monkeypatch.setitem(budget._SHARES, budget.Lane.CATCH_UP, (14, 15))
    monkeypatch.setattr(feed, "CHANNELS_PER_QUERY", 4)
    channels(relay, 20)
    async with running(ready=False):
        await until(lambda: sum(each.path == "/query" for each in relay.requests) == 6)

        await memory.sees(chat.say(channel=relay.open_dm(OWNER, AGENT)))


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("hidden", [(39002,), (39000, 39002)])
async def test_absence_from_the_list_is_not_leaving(chat, relay, memory, running, private, hidden):
    (channel,) = channels(relay, 1, private=private)
    # A removal before the agent was added again proves nothing about today.
    relay.remove_member(channel, AGENT)
    relay.add_member(channel, AGENT)
    async with running() as following:
        fault = relay.faults.omit(lambda event: event.kind in hidden and event.value("d") == channel)
        await compared(following, relay)
        await memory.sees(chat.say(channel=channel))
        assert channel in memory.channels

        fault.release()
        await compared(following, relay)
        assert channel in memory.channels


@pytest.mark.parametrize("private", [False, True])
async def test_a_removal_is_believed_at_once(relay, memory, running, private):
    (channel,) = channels(relay, 1, private=private)
    async with running():
        relay.remove_member(channel, AGENT)
        await until(lambda: channel not in memory.channels)


async def test_channels_past_a_page_and_past_the_limit_are_followed_and_named(
    chat, relay, memory, running, monkeypatch
):
    for module, name, value in (
        (history, "_PAGE", 5),
        (feed, "MAX_CHANNELS", 5),
        (feed, "_MAX_SUBSCRIPTIONS", 7),
    ):
        monkeypatch.setattr(module, name, value)
    channels(relay, 4)
    async with running() as following:
        assert following.warnings == []
        excess = channels(relay, 3)
        await until(lambda: len(memory.channels) == 8)
        await compared(following, relay)

        assert {channel.id for channel in following.excess} == set(excess)
        assert [all(each in warning for each in excess) for warning in following.warnings] == [True]
        said = [chat.say(channel=channel) for channel in memory.channels]
        await compared(following, relay)
    assert (memory.taken, memory.missed) == ({event.id for event in said}, 0)


async def test_a_floor_and_cursors_from_a_fast_clock_hide_nothing(chat, relay, memory, running):
    before = chat.say(at=time.time() - 60)
    memory.floor = memory.listed_at = int(time.time()) + 7200
    async with running():
        await relay.stop()
        across_reconnect = chat.say()
        await relay.start()
        await memory.sees(across_reconnect)
    memory.cursors[chat.channel] += 7200
    across_restart = chat.say()

    async with running():
        assert (across_restart.id in memory.taken, before.id in memory.taken) == (True, False)


async def test_federated_identity_is_the_stated_problem_and_is_logged_once(relay, running):
    relay.require_federation()
    with capture_logs() as logs:
        async with running(ready=False) as following:
            await relay.until(lambda: sum(each.status == 401 for each in relay.requests) >= 3)
            assert "requires federated identity (NIP-FI)" in following.problem

    assert [entry["event"] for entry in logs] == ["relay_refuses_agent"]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ([["t", "stream"], ["t", "dm"], ["t", "private"]], (ChannelType.STREAM, False)),
        ([["t", "forum"], ["hidden"], ["private"]], (ChannelType.FORUM, True)),
        ([["hidden"]], (ChannelType.DM, False)),
        ([["t", "system"], ["hidden"]], None),
    ],
)
async def test_only_the_first_t_tag_is_a_channels_type(chat, relay, memory, running, tags, expected):
    described = [["d", chat.channel], *tags]
    relay.inject(sign_event(relay.keys, kinds.CHANNEL_METADATA, "", described, created_at=time.time() + 9))
    async with running():
        channel = memory.channels.get(chat.channel)
        assert (channel and (channel.type, channel.private)) == expected
