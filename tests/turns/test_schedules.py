"""Schedules from the tool's call to the firing's answer, on a fake clock that starts on a Friday at 08:00 UTC."""

import asyncio
import contextlib
import json
from datetime import datetime
from types import SimpleNamespace

import pytest

from gateway.gate.gate import Gate
from gateway.gate.recheck import Recheck
from gateway.intake.interests import gate_policy
from gateway.intake.schedules import Schedules
from gateway.model.channel import Channel, ChannelType
from gateway.model.outcome import Completed
from gateway.model.plan import TurnReport
from gateway.model.schedule import MAX_CHAIN, MAX_SCHEDULES
from gateway.model.scope import Scope
from gateway.model.states import Cause, Trust
from gateway.nostr import kinds
from gateway.nostr.event import decode_event
from gateway.nostr.identity import Identity
from gateway.nostr.threads import thread_of
from gateway.prompts.render import schedule_note
from gateway.store import amendments, channels, roster, schedules
from gateway.store.retention import Retention, prune
from gateway.tools.call import Call
from gateway.tools.catalog import run_tool
from gateway.turns.fate import decide_fate
from gateway.turns.plan import open_turn
from gateway.turns.settle import settle
from tests.support.agent import agent_settings
from tests.support.people import CHANNEL, OWNER, STRANGER, keys_for
from tests.turns.rig import running_rig

OTHER = "00000000-0000-4000-8000-00000000beef"
ADA, BOB = keys_for("ada"), keys_for("bob")
HOUR, DAY = 3600, 86400
HOURLY = "0 * * * *"
TEAM = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": f"{ADA.pubkey},{BOB.pubkey}"}


@pytest.fixture
def env():
    return {}


def real_recheck(live):
    """Nobody is a sibling."""
    lookups = SimpleNamespace(is_sibling=lambda author, event: False)
    return Recheck(Gate(live.now.keys.pubkey, gate_policy(live, None), lookups.is_sibling), lookups)


@pytest.fixture
async def rig(tmp_path, env):
    env = {"BUZZ_GATEWAY_TIMEZONE": "Europe/Berlin", "BUZZ_ACP_LAZY_POOL": True, **TEAM, **env}
    async with running_rig(tmp_path, real_recheck, **env) as rig:
        rig.reload = lambda **changed: setattr(rig.live, "now", agent_settings(**env | changed))
        rig.channels = {id: Channel(id, ChannelType.STREAM) for id in (CHANNEL, OTHER)}
        await rig.do(channels.save, rig.channels.values(), dict.fromkeys(rig.channels, 2**40))
        gate = real_recheck(rig.live).gate
        rig.schedules = Schedules(
            rig.store,
            rig.identity,
            rig.metrics,
            rig.clock,
            has_thread_sessions=lambda id: gate.has_thread_sessions(rig.channels[id]),
        )
        firing = asyncio.create_task(rig.schedules.run())
        yield rig
        firing.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await firing


async def call(rig, tool, scope=None, /, **arguments):
    """In the newest turn. Returns the result, or the text of a refusal."""
    plan = rig.runs[-1].plan
    scope = scope or Scope(plan.place, plan.trust, plan.id, messages=plan.messages)
    relay = SimpleNamespace(identity=Identity(rig.settings.keys))
    made = Call(rig.live.now, relay, rig, rig.store, None, None, None, None, scope, lambda: True)
    result = await run_tool(tool, arguments, made)
    await rig.settle()
    text = result["content"][0]["text"]
    return text if result["isError"] else json.loads(text)


async def set_one(rig, text="Look again.", *, author=OWNER, channel=CHANNEL, **when):
    """Returns the schedule's id."""
    await rig.ask(f"{text} {when}", author=author, channel=channel)
    result = await call(rig, "schedule", text=text, **when)
    await rig.end()
    return result["id"]


def firings(rig):
    return [run.plan for run in rig.runs if run.plan.cause is Cause.SCHEDULE]


async def events(rig, purpose):
    rows = await rig.rows(f"SELECT event FROM outbox WHERE purpose = '{purpose}' ORDER BY seq")
    return [decode_event(event) for (event,) in rows]


async def states(rig):
    return [state for (state,) in await rig.rows("SELECT state FROM schedules ORDER BY created_at, state")]


def counted(rig, name, **labels):
    return rig.registry.get_sample_value(f"buzz_gateway_{name}", {"agent": rig.settings.name, **labels})


async def test_a_one_off_runs_once_at_its_time_and_is_answered_in_the_thread_that_asked(rig):
    asking = await rig.ask()
    result = await call(rig, "schedule", text="Look again.", in_seconds=HOUR)
    await rig.end()
    assert result["next"] == "Friday 15 January 2027 at 10:00 (Europe/Berlin)"

    await rig.advance(HOUR - 1)
    assert firings(rig) == []
    await rig.advance(1)
    await rig.end(Completed("Still green."))
    await rig.advance(DAY)

    (plan,) = firings(rig)
    answer = (await events(rig, "reply"))[-1]
    assert (plan.batch[0].text, plan.askers, plan.trust) == ("Look again.", [OWNER.pubkey], Trust.OWNER)
    assert (answer.content, thread_of(answer).root) == ("Still green.", asking.id)
    assert answer.values("p") == [OWNER.pubkey]
    assert await rig.rows("SELECT state, text FROM schedules") == [("fired", "")]


async def test_a_repeat_starts_a_new_thread_each_time_and_no_reply_posts_nothing(rig):
    await set_one(rig, cron="0 9 * * MON-FRI")
    for outcome in (
        None,
        None,
        Completed("Monday."),
        Completed("NO_REPLY", declined=True),
        Completed("Wednesday."),
    ):
        await rig.advance(DAY)
        if outcome:
            await rig.end(outcome)

    days = [datetime.fromtimestamp(plan.started_at, rig.settings.timezone) for plan in firings(rig)]
    assert [f"{day:%a %H:%M}" for day in days] == ["Mon 09:00", "Tue 09:00", "Wed 09:00"]
    posts = [(post.content, thread_of(post)) for post in await events(rig, "reply")]
    assert posts[1:] == [("Monday.", None), ("Wednesday.", None)]
    assert await events(rig, "notice") == []


async def test_in_a_forum_a_repeat_makes_a_post_and_its_one_off_a_comment_on_that(rig):
    rig.channels[CHANNEL] = Channel(CHANNEL, ChannelType.FORUM)
    await set_one(rig, cron=HOURLY)
    await rig.advance(HOUR)
    await call(rig, "schedule", text="Look again.", in_seconds=60)
    await rig.end()
    await rig.advance(60)
    await rig.end()

    _, post, comment = await events(rig, "reply")
    assert (post.kind, comment.kind, thread_of(comment).root) == (
        kinds.FORUM_POST,
        kinds.FORUM_COMMENT,
        post.id,
    )


async def test_a_late_result_of_a_repeat_goes_into_the_thread_that_its_answer_started(rig):
    await set_one(rig, cron=HOURLY)
    await rig.advance(HOUR)
    await rig.end(Completed("The build is running."))
    late = rig.runs[-1].plan.late("late", now=rig.clock.now(), trust=Trust.OWNER, worker=0)
    report = TurnReport(outcome=Completed("It passed."))
    await rig.do(open_turn, late)
    await rig.do(settle, late, report, decide_fate(late, report, now=0, chance=0), rig.identity)

    _, answer, result = await events(rig, "reply")
    assert (thread_of(answer), thread_of(result).root) == (None, answer.id)


@pytest.mark.parametrize("env", [{"BUZZ_ACP_SESSION_POLICY": "thread"}])
async def test_where_threads_have_sessions_a_repeat_keeps_one_of_its_own(rig):
    repeat = await set_one(rig, cron=HOURLY)
    for seconds in (HOUR, 60, HOUR):
        await rig.advance(seconds)
        if seconds == HOUR:
            await call(rig, "schedule", text="Look again.", in_seconds=60)
        await rig.end()

    assert [plan.conversation for plan in firings(rig)] == [f"{CHANNEL}/{repeat}"] * 3


async def test_missed_firings_become_one_and_the_next_is_on_time(rig):
    await set_one(rig, cron=HOURLY)

    await rig.advance(5.5 * HOUR)
    await rig.end()
    await rig.advance(0.5 * HOUR)

    late, on_time = (schedule_note(plan.batch[0], now=plan.started_at) for plan in firings(rig))
    assert "due on Friday 15 January 2027 at 10:00 (Europe/Berlin). It is running 4 hours late" in late
    assert "late" not in on_time
    assert [counted(rig, "schedule_firings_total", result=each) for each in ("late", "on_time")] == [1, 1]


async def test_a_firing_and_the_step_to_the_next_time_are_one_transaction(rig):
    await set_one(rig, cron=HOURLY)

    def fail_after_firing(tx):
        rig.schedules.attend(type(tx)(tx.connection, tx.agent, tx.now + HOUR))
        raise RuntimeError("killed")

    with pytest.raises(RuntimeError):
        await rig.do(fail_after_firing)
    await rig.advance(HOUR)
    await rig.end()
    await rig.do(rig.schedules.attend)

    assert len(firings(rig)) == 1


async def test_a_pause_holds_a_firing_and_later_ones_are_skipped_meanwhile(rig):
    await set_one(rig, cron=HOURLY)
    await rig.do(roster.set_paused, True, at=0)
    for _ in range(3):
        await rig.advance(HOUR)
    assert firings(rig) == []

    await rig.do(roster.set_paused, False, at=1)
    await rig.advance(HOUR)
    await rig.end()

    assert len(firings(rig)) == 1
    assert counted(rig, "schedule_firings_total", result="skipped") == 3


async def test_a_turn_that_is_run_again_does_not_set_its_schedule_twice(rig):
    await rig.ask()
    first = await call(rig, "schedule", text="Look again.", in_seconds=HOUR)
    await rig.fail()
    await rig.advance(60)

    again = await call(rig, "schedule", text="Look again.", in_seconds=HOUR)
    other = await call(rig, "schedule", text="Look again.", in_seconds=2 * HOUR)

    assert (len(rig.runs), again["id"], again["next_at"]) == (2, first["id"], first["next_at"])
    assert other["id"] != first["id"]
    assert await states(rig) == ["active"] * 2


async def test_a_firing_may_set_one_one_off_and_no_repeat(rig):
    await set_one(rig, in_seconds=60)
    await rig.advance(60)

    assert "no repeat" in await call(rig, "schedule", text="Often.", cron=HOURLY)
    first = await call(rig, "schedule", text="Once.", in_seconds=60)
    assert "only one more" in await call(rig, "schedule", text="Twice.", in_seconds=60)
    await call(rig, "cancel_schedule", id=first["id"])
    assert (await call(rig, "schedule", text="Twice.", in_seconds=60))["state"] == "active"


async def test_a_chain_of_one_offs_ends_at_its_limit_with_one_notice(rig):
    await set_one(rig, in_seconds=60)
    for _ in range(MAX_CHAIN + 1):
        await rig.advance(60)
        results = [await call(rig, "schedule", text="Look again.", in_seconds=60) for _ in range(2)]
        await rig.end()

    assert len(firings(rig)) == MAX_CHAIN
    assert all("which is the limit" in result for result in results)
    assert ["20 times" in notice for notice in await rig.posts("notice")] == [True]
    assert counted(rig, "schedule_refusals_total", limit="chain")


async def test_the_limits_refuse_with_the_reason_and_are_counted(rig):
    await rig.ask()
    assert "at most every 5 minutes" in await call(rig, "schedule", text="Often.", cron="*/2 * * * *")
    for number in range(MAX_SCHEDULES):
        last = await call(rig, "schedule", text=f"{number} ".ljust(4000, "x"), in_seconds=DAY)

    assert "100 schedules" in await call(rig, "schedule", text="More.", in_seconds=DAY)
    assert [counted(rig, "schedule_refusals_total", limit=each) for each in ("count", "interval")] == [1, 1]
    assert counted(rig, "schedules", state="active") == MAX_SCHEDULES
    assert len(str(await call(rig, "list_schedules"))) < 80_000
    await call(rig, "cancel_schedule", id=last["id"])
    assert (await call(rig, "schedule", text="More.", in_seconds=DAY))["state"] == "active"


async def test_bad_arguments_are_refused_with_the_cause(rig):
    await rig.ask()
    for arguments, cause in [
        ({}, "exactly one"),
        ({"in_seconds": 5, "cron": HOURLY}, "exactly one"),
        ({"in_seconds": -5}, ">= 0"),
        ({"in_seconds": 10**10}, "10 years"),
        ({"in_seconds": 5, "text": " "}, "empty"),
        ({"at": "2027-01-15T08:30"}, "it is now Friday 15 January 2027 at 09:00 (Europe/Berlin)"),
        ({"at": "0001-01-01T00:00"}, "has passed"),
        ({"at": "9999-12-31T23:59"}, "10 years"),
        ({"at": "noon"}, "not a date"),
        ({"cron": "0 0 */31 2 1#5"}, "No day matches"),
        ({"cron": HOURLY, "timezone": "Mars"}, "not a time zone"),
    ]:
        assert cause in await call(rig, "schedule", **{"text": "Look.", **arguments})
    assert await states(rig) == []
    result = await call(rig, "schedule", text="Look.\0", at="2027-01-15T08:30", timezone="america/new_york")
    assert result["next_at"] == "2027-01-15T13:30:00Z"


@pytest.mark.parametrize("env", [{"BUZZ_ACP_RESPOND_TO": "anyone"}])
@pytest.mark.parametrize("trust", [Trust.GUEST, Trust.WORKFLOW])
async def test_guests_and_workflows_can_neither_set_nor_cancel_one(rig, trust):
    owners = await set_one(rig, cron=HOURLY)
    await rig.ask(author=STRANGER if trust is Trust.GUEST else OWNER, trust=trust)

    assert "cannot set a schedule" in await call(rig, "schedule", text="Look.", in_seconds=60)
    assert "only that person's own" in await call(rig, "cancel_schedule", id=owners)
    assert await states(rig) == ["active"]


async def test_a_heartbeat_can_list_but_not_set_one(rig):
    await set_one(rig, cron=HOURLY)
    heartbeat = Scope(None, Trust.OWNER, "turn")

    assert "has nobody" in await call(rig, "schedule", heartbeat, text="Look.", in_seconds=60)
    assert len((await call(rig, "list_schedules", heartbeat))["schedules"]) == 1


async def test_below_full_trust_the_tools_see_this_channel_and_cancel_only_the_askers(rig):
    owners, bobs = [await set_one(rig, author=each, cron=HOURLY) for each in (OWNER, BOB)]
    adas, elsewhere = [await set_one(rig, author=ADA, channel=each, cron=HOURLY) for each in (CHANNEL, OTHER)]
    await rig.ask(author=ADA)

    assert {each["id"] for each in (await call(rig, "list_schedules"))["schedules"]} == {owners, bobs, adas}
    assert "no such schedule" in await call(rig, "cancel_schedule", id=elsewhere)
    for others in (owners, bobs):
        assert "only that person's own" in await call(rig, "cancel_schedule", id=others)
    assert (await call(rig, "cancel_schedule", id=f"`{adas.upper()}`"))["state"] == "cancelled"

    await rig.end()
    await rig.ask()
    assert (await call(rig, "cancel_schedule", id=elsewhere))["state"] == "cancelled"
    assert {each["id"] for each in (await call(rig, "list_schedules"))["schedules"]} == {owners, bobs}


async def test_it_is_the_least_trusted_askers_and_never_gains_rights(rig):
    await rig.do(roster.set_paused, True, at=0)
    for author in (ADA, OWNER):
        await rig.ask(author=author, place="a" * 64)
    await rig.do(roster.set_paused, False, at=1)
    await call(rig, "schedule", text="Look.", cron=HOURLY)
    await rig.end()

    rig.reload(BUZZ_ACP_AGENT_OWNER=ADA.pubkey)
    await rig.advance(HOUR)

    assert [(plan.askers, plan.trust) for plan in firings(rig)] == [([ADA.pubkey], Trust.LISTED)]


async def test_it_runs_with_no_more_than_its_creator_has_when_it_fires(rig):
    await set_one(rig, author=ADA, cron=HOURLY)

    rig.reload(BUZZ_ACP_RESPOND_TO="anyone")
    await rig.advance(HOUR)
    await rig.end()
    rig.reload(BUZZ_ACP_RESPOND_TO="owner-only")
    await rig.advance(HOUR)

    assert [plan.trust for plan in firings(rig)] == [Trust.GUEST]
    assert await rig.rows("SELECT reason FROM inbox WHERE state = 'dead'") == [("not_admitted",)]


@pytest.mark.parametrize("env", [{"BUZZ_GATEWAY_RETRY_LIMIT": 0}])
async def test_three_dead_letters_in_a_row_suspend_it_and_tell_its_creator(rig):
    repeat = await set_one(rig, "Ping @Bob", author=ADA, cron=HOURLY)
    for step in (rig.fail, rig.fail, rig.end, rig.fail, rig.fail):
        await rig.advance(HOUR)
        await step()
    assert await states(rig) == ["active"]

    await rig.advance(HOUR)
    await rig.fail()
    (notice,) = [each for each in await events(rig, "notice") if "suspended" in each.content]
    await rig.advance(DAY)

    assert (await states(rig), len(firings(rig))) == (["suspended"], 6)
    assert (repeat in notice.content, "@Bob" in notice.content, notice.values("p")) == (
        True,
        False,
        [ADA.pubkey],
    )
    assert counted(rig, "schedules", state="suspended") == 1


@pytest.mark.parametrize("env", [{"BUZZ_GATEWAY_RETRY_LIMIT": 0}])
async def test_a_replay_that_is_answered_ends_a_run_of_failures(rig):
    await set_one(rig, cron=HOURLY)
    for _ in range(2):
        await rig.advance(HOUR)
        await rig.fail()
    await rig.replay()
    for _ in range(2):
        await rig.end()

    await rig.advance(HOUR)
    await rig.fail()

    assert await rig.rows("SELECT state, failures FROM schedules") == [("active", 1)]


async def test_cancelling_takes_a_waiting_firing_along_and_lets_a_running_one_finish(rig):
    running, waiting = [await set_one(rig, in_seconds=seconds) for seconds in (60, 61)]
    await rig.advance(61)

    assert (await call(rig, "cancel_schedule", id=waiting))["state"] == "cancelled"
    assert "already ended" in (await call(rig, "cancel_schedule", id=running))["note"]
    await rig.end()

    reasons = await rig.rows("SELECT reason FROM inbox WHERE prompt_tag LIKE '%schedule' ORDER BY seq")
    assert reasons == [("answered",), ("unscheduled",)]


async def test_leaving_the_channel_ends_it_and_lets_none_be_set_there(rig):
    await set_one(rig, cron=HOURLY)
    await set_one(rig, channel=OTHER, cron=HOURLY)
    await rig.ask()

    await rig.do(channels.forget, [CHANNEL])
    assert "no longer in this channel" in await call(rig, "schedule", text="Look.", in_seconds=60)
    await rig.do(amendments.cancel_in_channels, [CHANNEL])
    await rig.advance(HOUR)

    assert await states(rig) == ["active", "left_channel"]
    assert [plan.channel.id for plan in firings(rig)] == [OTHER]


async def test_pruning_removes_what_has_ended_and_never_what_is_to_come(rig):
    await set_one(rig, in_seconds=300 * DAY)
    await rig.do(schedules.cancel, await set_one(rig, cron=HOURLY))
    keep = Retention(finished=7 * DAY, dead=30 * DAY, overlap=1000)

    await rig.do(prune, keep)
    assert await states(rig) == ["active", "cancelled"]
    await rig.advance(200 * DAY)
    await rig.do(prune, keep)
    assert await states(rig) == ["active"]
