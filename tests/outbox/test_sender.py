"""The outbox keeps order within a thread, and lets nothing else wait for a post that fails."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest
from sqlalchemy import update

from gateway.model.message import Destination, Purpose
from gateway.outbox import compose, sender
from gateway.relay.errors import RateLimited, RelayError
from gateway.store import outbox, schema
from gateway.store.schema import Delivery
from tests.support.agent import running_agent
from tests.support.people import AGENT, OWNER, message
from tests.support.waiting import until


class Desk:
    """A sender on the relay double, with two channels."""

    def __init__(self, relay, agent):
        self.relay, self.agent = relay, agent
        self.channels = [relay.create_channel(owner=OWNER, bots=[AGENT]) for _ in range(2)]
        self.sender = sender.Sender(agent.relay, agent.store, agent.metrics, follows_threads=lambda _: False)

    def thread(self, channel=0):
        channel = self.channels[channel]
        return Destination.under(channel, [self.relay.inject(message(OWNER, channel=channel))])

    async def post(self, text, to=None):
        post = compose.compose(self.agent.identity, Purpose.REPLY, text, to or self.thread())
        await self.agent.store.run(outbox.add, post)
        return post

    async def state(self, post):
        return (await self.agent.store.run(outbox.delivery, post.id))[0]

    async def reaches(self, post, state):
        async def is_so():
            return await self.state(post) is state

        await until(is_so)

    def posted(self):
        return [event.content for event in self.relay.published if event.pubkey == AGENT.pubkey]

    def fail(self, status, text="bad"):
        return self.relay.faults.refuse_events("", lambda event: event.content == text, status=status)

    async def let_an_hour_pass(self):
        times = {name: schema.outbox.c[name] - 3600 for name in ("added_at", "state_at")}
        await self.agent.store.run(lambda tx: tx.execute(update(schema.outbox).values(times)))

    @contextlib.asynccontextmanager
    async def sending(self):
        task = asyncio.create_task(self.sender.run())
        yield
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@pytest.fixture
async def desk(relay, tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "doubling", lambda *_, **__: 0.005)
    monkeypatch.setattr(sender, "OUTAGE_MARGIN_SECONDS", 0.0)
    async with running_agent(relay.url, tmp_path) as agent:
        yield Desk(relay, agent)


@pytest.mark.parametrize("failure", [500, 403, 502, "hangs"])
async def test_posts_that_fail_delay_no_other_thread(desk, monkeypatch, failure):
    publish = desk.agent.relay.publish

    async def spoilt(event, lane):
        if event.content != "bad":
            return await publish(event, lane)
        if failure == "hangs":
            await asyncio.Event().wait()
        raise RelayError(f"HTTP {failure}", status=failure)

    monkeypatch.setattr(desk.agent.relay, "publish", spoilt)
    for _ in range(8):
        await desk.post("bad")
    async with desk.sending():
        await desk.reaches(await desk.post("in the same channel"), Delivery.SENT)
        for _ in range(70):
            await desk.post("bad")
        await desk.reaches(await desk.post("in another", desk.thread(1)), Delivery.SENT)


async def test_a_rate_limit_on_one_channels_posts_holds_back_only_that_channel(desk):
    limit = "rate-limited: quota exceeded; retry in 60s"
    desk.relay.faults.refuse_events(limit, lambda event: event.content == "bad")
    await desk.post("bad")
    async with desk.sending():
        await desk.sender.flush()
        await desk.post("in the same channel")
        await desk.reaches(await desk.post("in another", desk.thread(1)), Delivery.SENT)
    assert desk.posted() == ["in another"]


async def test_a_thread_keeps_its_order_and_the_post_that_holds_it_is_named(desk):
    fault, thread = desk.fail(500), desk.thread()
    await desk.post("bad", thread)
    second = await desk.post("second", thread)
    async with desk.sending():
        await fault.reached(5)
        await desk.sender.flush()
        assert (desk.posted(), desk.sender.stuck_posts) == ([], 1)
        assert desk.sender.warnings == [f"the outbox is stuck on 1 post (channel {thread.channel}): HTTP 500"]

        fault.release()
        await desk.reaches(second, Delivery.SENT)
        await desk.sender.flush()
    assert (desk.posted(), desk.sender.warnings) == (["bad", "second"], [])


async def test_stuck_posts_share_one_allowance_of_tries(desk, monkeypatch):
    desk.sender._stuck_tries = sender.Bucket(5, 6)
    fault = desk.fail(500)
    for _ in range(4):
        await desk.post("bad")
    async with desk.sending():
        await fault.reached(4 * sender.STUCK_AFTER_FAILURES + 5)
        for _ in range(5):
            await desk.reaches(await desk.post("good"), Delivery.SENT)
    assert fault.hits == 4 * sender.STUCK_AFTER_FAILURES + 5


@pytest.mark.parametrize("same_thread", [False, True])
async def test_a_post_that_is_singled_out_for_an_hour_is_given_up(desk, same_thread):
    fault, thread = desk.fail(403), desk.thread()
    bad = await desk.post("bad", thread)
    await desk.let_an_hour_pass()
    async with desk.sending():
        await fault.reached(6)
        assert await desk.state(bad) is Delivery.PENDING

        await desk.post("good", thread if same_thread else None)
        await desk.reaches(bad, Delivery.REFUSED)
    assert desk.posted() == ["good"]


async def test_a_post_that_is_rate_limited_for_hours_is_kept_until_the_relay_takes_it(desk, monkeypatch):
    publish, tries = desk.agent.relay.publish, iter(range(2 * sender.STUCK_AFTER_FAILURES))

    async def limited(event, lane):
        if event.content == "limited" and next(tries, None) is not None:
            await desk.reaches(other, Delivery.SENT)
            raise RateLimited("rate-limited: quota exceeded", 0)
        await publish(event, lane)

    monkeypatch.setattr(desk.agent.relay, "publish", limited)
    post, other = await desk.post("limited"), await desk.post("other", desk.thread(1))
    await desk.let_an_hour_pass()
    async with desk.sending():
        await desk.reaches(post, Delivery.SENT)


async def test_an_outage_of_hours_makes_no_dead_letter(desk):
    outage = desk.relay.faults.fail_http(403, path="/events", message="")
    posts = [await desk.post(text) for text in ("one", "two")]
    await desk.let_an_hour_pass()
    async with desk.sending():
        await outage.reached(16)
        outage.release()
        for post in posts:
            await desk.reaches(post, Delivery.SENT)


async def test_a_reply_made_while_the_clock_was_two_hours_ahead_is_sent_at_once(desk, monkeypatch):
    ahead = time.time() + 7200
    monkeypatch.setattr(compose, "time", SimpleNamespace(time=lambda: ahead))
    monkeypatch.setattr(desk.agent.store._clock, "now", lambda: ahead)
    post = await desk.post("now")
    async with desk.sending():
        await desk.reaches(post, Delivery.SENT)
    assert desk.posted() == ["now"]
