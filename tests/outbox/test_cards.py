"""Progress cards on the relay double, with the test moving the clock and the inbox."""

from dataclasses import replace

import pytest

from gateway.acp.events import Plan, PlanStep, Text, ToolCall
from gateway.config.live import LiveSettings
from gateway.model.message import Entry
from gateway.model.reasons import Postponed
from gateway.model.states import State, Trust
from gateway.nostr import kinds
from gateway.nostr.markers import written_for
from gateway.nostr.threads import thread_of, under
from gateway.outbox.cards import Cards
from gateway.outbox.progress import Progress
from gateway.store import admission, backlog, cards, charges, roster
from gateway.store.transitions import move
from tests.support.agent import running_agent
from tests.support.clock import FakeClock
from tests.support.people import AGENT, OWNER, message
from tests.turns.rig import plan_for


class Room:
    def __init__(self, relay, agent, channel):
        self.relay, self.agent, self.store, self.channel = relay, agent, agent.store, channel
        self.clock = self.store._clock = FakeClock()
        self.cards = self.new_cards()

    def new_cards(self):
        agent = self.agent
        return Cards(LiveSettings(agent.settings), agent.relay, self.store, agent.metrics, self.clock)

    async def ask(self, reply_to=None, trust=Trust.OWNER, **fields):
        tags = under(reply_to).tags() if reply_to else []
        event = self.relay.inject(message(OWNER, channel=self.channel, tags=tags))
        place = reply_to.id if reply_to else ""
        entry = Entry(event, self.channel, self.channel, place, State.QUEUED, trust=trust, **fields)
        await self.store.run(admission.record, [entry])
        return event

    async def move(self, event, to):
        (row,) = (each for each in await self.store.run(backlog.unfinished) if each.event_id == event.id)
        await self.store.run(move, [row.seq], sources=list(State), to=to)

    async def start(self, event):
        await self.move(event, State.RUNNING)
        plan = plan_for(self.agent.settings, await self.store.run(backlog.running))
        return Progress(replace(plan, started_at=self.clock.now()), self.clock)

    async def after(self, seconds):
        """What the agent publishes once that time has passed."""
        before = len(self.relay.published)
        self.clock.advance(seconds)
        await self.cards.update()
        return self.relay.published[before:]


@pytest.fixture
async def room(relay, tmp_path):
    channel = relay.create_channel(owner=OWNER, bots=[AGENT])
    async with running_agent(relay.url, tmp_path, BUZZ_GATEWAY_PROGRESS_AFTER=60) as agent:
        yield Room(relay, agent, channel)


def texts(events):
    return [event.content for event in events]


async def test_one_card_shows_the_plan_and_the_step_and_then_shrinks(room):
    question = await room.ask()
    turn = await room.start(question)
    with room.cards.showing(turn):
        assert await room.after(59) == []
        turn.read(Plan((PlanStep("Read @Scout's `log`", "completed"), PlanStep("Fix", "in_progress"))))
        turn.read(ToolCall("1", is_new=True, title=f"echo {AGENT.nsec}", input="input", content="output"))
        (card,) = await room.after(1)
        assert card.content == (
            "⏳ Still working on this, 60 seconds so far.\n\n"
            "- ✅ `Read @Scout's log`\n- ▶️ `Fix`\n\nNow: `echo ***`"
        )
        assert (thread_of(card).parent, card.values("p")) == (question.id, [])

        turn.read(ToolCall("1", status="completed", content="output"))
        turn.read(Text("The answer"))
        (edit,) = await room.after(5)
        assert (edit.kind, edit.values("e")) == (kinds.EDIT, [card.id])
        assert edit.content.endswith("Now: writing")
        with turn.asking():
            assert await room.after(4.9) == []
            assert "waiting for an answer" in (await room.after(0.2))[0].content
        assert "silent for over 60 seconds" in (await room.after(60))[0].content

    await room.move(question, State.DONE)
    (last,) = await room.after(5)
    assert (last.content, last.created_at > edit.created_at) == ("✅ Finished after 2 minutes.", True)
    assert (await room.after(600), await room.store.run(cards.load)) == ([], [])


async def test_a_card_with_no_news_is_edited_ever_more_rarely(room):
    turn, edits = await room.start(await room.ask()), []
    with room.cards.showing(turn):
        for _ in range(60):
            edits += await room.after(10)

    assert 5 < len(edits) < 12


async def test_each_place_gets_one_card_for_a_wait_which_goes_on_when_the_turn_starts(room):
    first, second = await room.ask(), await room.ask()
    reply = await room.ask(first)
    await room.ask(second, from_agent=True, trust=Trust.SIBLING)
    assert await room.after(59) == []

    posted = {thread_of(card).parent: card for card in await room.after(2)}
    assert posted.keys() == {first.id, reply.id}
    assert "all my workers are busy" in posted[first.id].content
    assert await room.after(60) == []

    with room.cards.showing(await room.start(reply)):
        edits = {edit.value("e"): edit.content for edit in await room.after(5)}
    assert edits[posted[reply.id].id].startswith("⏳ Still working on this, 5 seconds")
    assert "still working on an earlier message" in edits[posted[first.id].id]


async def test_a_wait_that_has_a_notice_gets_no_card(room):
    await room.store.run(roster.change, paused=True)
    await room.ask()

    assert await room.after(600) == []


@pytest.mark.parametrize("has_card", [True, False])
async def test_a_wait_for_a_persons_budget_is_not_put_down_to_busy_workers(room, has_card):
    await room.ask()
    room.clock.advance(600)
    if has_card:
        await room.after(0)
    batch, until = await room.store.run(backlog.next_batch), room.clock.now() + 100
    await room.store.run(charges.postpone, batch, Postponed.PERSON_BUDGET, until=until, everywhere=True)

    assert texts(await room.after(5)) == ["⏸️ This is waiting: a budget is spent."] * has_card


async def test_a_card_of_a_guests_turn_says_whom_it_is_for(room):
    question = await room.ask(trust=Trust.GUEST)
    events = await room.after(61)
    await room.move(question, State.CANCELLED)
    events += await room.after(5)

    assert [written_for(event) for event in events] == [["guest"], ["guest"]]
    assert events[1].content == "⏹️ Cancelled."


async def test_after_a_stop_or_a_crash_no_card_says_working(room, relay):
    question = await room.ask()
    with room.cards.showing(await room.start(question)):
        (card,) = await room.after(60)
    await room.cards.leave()
    assert "has stopped" in relay.published[-1].content

    await room.move(question, State.DONE)
    room.cards = room.new_cards()
    outage = relay.faults.fail_http(502, path="/events")
    await room.cards.take_up_stored()
    assert (await room.after(5), outage.hits) == ([], 1)
    outage.release()
    (last,) = await room.after(5)
    assert (last.content, last.values("e")) == ("✅ Finished.", [card.id])


async def test_a_card_that_cannot_be_edited_is_not_repeated_and_is_deleted_at_the_end(room, relay):
    refusal = relay.faults.refuse_events("restricted: unknown kind", lambda event: event.kind == kinds.EDIT)
    question = await room.ask()
    with room.cards.showing(await room.start(question)):
        (card,) = await room.after(60)
        assert (await room.after(600), await room.after(600), refusal.hits) == ([], [], 1)
    await room.move(question, State.DONE)

    (deletion,) = await room.after(5)
    assert (deletion.kind, deletion.values("e")) == (kinds.DELETION, [card.id])


async def test_a_relay_without_edits_gets_notes_ever_more_rarely_and_none_for_a_wait(room, monkeypatch):
    monkeypatch.setattr(type(room.agent.relay), "has_edits", False)
    turn, notes = await room.start(await room.ask()), []
    await room.ask()
    with room.cards.showing(turn):
        for _ in range(20):
            notes += await room.after(30)

    assert [text.partition("\n")[0] for text in texts(notes)] == [
        f"⏳ Still working on this, {time} so far." for time in ("60 seconds", "3 minutes", "9 minutes")
    ]


def test_a_long_plan_is_shown_from_its_first_open_step(room):
    turn = Progress(replace(plan_for(room.agent.settings, []), started_at=room.clock.now()), room.clock)
    turn.read(Plan(tuple(PlanStep(str(step), "completed" if step < 50 else "pending") for step in range(99))))

    lines = turn.details().splitlines()
    assert lines[:3] == ["- ✅ 49 earlier steps", "- ✅ `49`", "- ⬜ `50`"]
    assert lines[13:] == ["- and 38 more steps"]
