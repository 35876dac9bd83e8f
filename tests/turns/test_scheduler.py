from gateway.model.changes import Buried
from gateway.model.outcome import Completed, Usage
from gateway.model.reasons import Rerun
from gateway.store import roster
from tests.turns.rig import running_rig

OTHER = "22222222-2222-4222-8222-222222222222"


async def test_a_turn_has_a_row_from_its_claim_and_is_closed_with_its_reply(tmp_path):
    async with running_rig(tmp_path) as rig:
        question, began = await rig.ask(), rig.clock.now()
        record = "SELECT cause, started_at, ended_at, outcome, tool_calls, input_tokens, usd FROM turns"
        assert await rig.rows(record) == [("message", began, None, None, None, None, None)]

        await rig.advance(7)
        await rig.end(Completed("42."), usage=Usage(input_tokens=10), tool_calls=2)

        assert await rig.rows(record) == [("message", began, began + 7, "answered", 2, 10, None)]
        assert (await rig.state(question), await rig.posts("reply")) == (("done", "answered"), ["42."])


async def test_one_worker_takes_conversations_in_the_order_that_they_began_to_wait(tmp_path):
    async with running_rig(tmp_path) as rig:
        await rig.ask("first")
        for words, channel in (("elsewhere", OTHER), ("here", rig.runs[0].plan.channel.id), ("more", OTHER)):
            await rig.advance(1)
            await rig.ask(words, channel=channel)
        for _ in range(2):
            await rig.end()

        batches = [sorted(message.text for message in run.plan.batch) for run in rig.runs]
        assert batches == [["first"], ["elsewhere", "more"], ["here"]]


async def test_a_failed_turn_runs_again_only_after_its_delay(tmp_path):
    async with running_rig(tmp_path, BUZZ_GATEWAY_RETRY_DELAY=100) as rig:
        await rig.ask()
        await rig.fail()

        await rig.advance(79)
        assert len(rig.runs) == 1
        await rig.advance(42)
        assert rig.runs[1].plan.batch[0].rerun is Rerun.FAILURE


async def test_a_replayed_turn_cap_letter_says_that_it_is_a_rerun(tmp_path):
    async with running_rig(tmp_path) as rig:
        await rig.ask()
        await rig.fail("turn_cap")

        await rig.replay()

        assert rig.runs[1].plan.batch[0].rerun is Rerun.FAILURE


async def test_a_message_expires_behind_a_long_turn_and_that_is_announced(tmp_path):
    async with running_rig(tmp_path, BUZZ_GATEWAY_MAX_AGE=600) as rig:
        buried = []
        rig.store.listen(Buried, buried.append)
        await rig.ask()
        waiting = await rig.ask(channel=OTHER)

        await rig.advance(599)
        assert buried == []
        await rig.advance(2)
        assert [(each.reason, each.event_ids) for each in buried] == [("expired", [waiting.id])]


async def test_a_pause_holds_messages_without_ageing_them(tmp_path):
    async with running_rig(tmp_path, BUZZ_GATEWAY_MAX_AGE=600) as rig:
        await rig.do(roster.set_paused, True, at=rig.clock.now())
        question = await rig.ask()
        await rig.advance(5000)
        assert rig.runs == []

        await rig.do(roster.set_paused, False, at=rig.clock.now())

        assert await rig.state(question) == ("running", None)


async def test_what_was_queued_while_the_clock_was_ahead_runs_once_it_is_put_right(tmp_path):
    async with running_rig(tmp_path) as rig:
        await rig.ask("fails")
        await rig.advance(7200)
        await rig.fail()
        await rig.ask("runs", channel=OTHER)
        await rig.ask("waits", channel=OTHER)
        await rig.advance(-7200)

        for _ in range(2):
            await rig.end()

        assert [run.plan.batch[0].text for run in rig.runs[2:]] == ["fails", "waits"]
