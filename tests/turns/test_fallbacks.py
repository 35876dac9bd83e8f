import contextlib

import pytest

from gateway.model.outcome import Cancelled, Failure, FailureCause, FailureKind
from gateway.model.reasons import Wait
from gateway.turns.fate import PROBE_SECONDS
from tests.turns.rig import running_rig

OUTAGE = Failure(FailureKind.ERROR, "529", cause=FailureCause.OVERLOAD)
OTHER = "22222222-2222-4222-8222-222222222222"


def with_fallbacks(folder, *models, **env):
    for model in models:
        (folder / f"{model}.env").write_text(f"BUZZ_ACP_MODEL={model}\n")
    files = ",".join(f"{folder}/{each}.env" for each in models)
    return running_rig(folder, BUZZ_GATEWAY_FALLBACKS=files, **env)


def models(rig):
    return [run.plan.model for run in rig.runs]


@pytest.mark.parametrize("kind", ["usage_limit", "auth", "model", "setup"])
async def test_work_moves_on_at_once_and_the_thread_is_told_once(tmp_path, kind):
    async with with_fallbacks(tmp_path, "second") as rig:
        first = await rig.ask()
        await rig.fail(kind)
        await rig.end()
        await rig.ask()
        await rig.end()

        assert (models(rig), await rig.state(first)) == ([None, "second", "second"], ("done", "answered"))
        assert ["fallback" in notice for notice in await rig.posts("notice")] == [True]


@pytest.mark.parametrize(("tool_calls", "is_rerun"), [(0, False), (1, True)])
async def test_a_turn_whose_tools_ran_is_a_rerun(tmp_path, tool_calls, is_rerun):
    async with with_fallbacks(tmp_path, "second") as rig:
        await rig.ask()
        await rig.fail("auth", tool_calls=tool_calls)

        assert bool(rig.runs[1].plan.batch[0].rerun) == is_rerun


async def test_an_outage_is_two_failures_in_a_row(tmp_path):
    async with with_fallbacks(tmp_path, "second") as rig:
        await rig.ask()
        for failure in (OUTAGE, Failure(FailureKind.ERROR, "other"), OUTAGE):
            await rig.end(failure)
            await rig.advance(300)
        assert models(rig) == [None] * 4

        await rig.end(OUTAGE)
        assert models(rig)[4:] == ["second"]


@pytest.mark.parametrize(("kind", "wait"), [("usage_limit", 5000), ("auth", PROBE_SECONDS)])
async def test_the_first_is_probed_and_taken_back(tmp_path, kind, wait):
    async with with_fallbacks(tmp_path, "second") as rig:
        await rig.ask()
        await rig.fail(kind, reset_at=rig.clock.now() + wait)
        await rig.end()
        for seconds in (wait - 1, 1, 0):
            await rig.advance(seconds)
            await rig.ask()
            await rig.end()

        assert models(rig) == [None, "second", "second", None, None]
        assert await rig.do(rig.limits.failing) == []


async def test_when_all_have_failed_the_fate_is_that_of_the_first(tmp_path):
    async with with_fallbacks(tmp_path, "second", "third") as rig:
        event = await rig.ask()
        for kind in ("auth", "usage_limit", "model", "auth"):
            await rig.fail(kind)

        assert (models(rig), await rig.state(event)) == ([None, "second", "third", None], ("dead", "auth"))


async def test_when_all_have_failed_a_limit_of_the_first_is_waited_out(tmp_path):
    async with with_fallbacks(tmp_path, "second") as rig:
        event = await rig.ask()
        await rig.fail("usage_limit", reset_at=rig.clock.now() + 100)
        await rig.fail("auth")

        assert (await rig.do(rig.limits.waiting)).reason is Wait.USAGE_LIMIT
        await rig.advance(100)
        await rig.end()
        assert (models(rig), await rig.state(event)) == ([None, "second", None], ("done", "answered"))


@contextlib.asynccontextmanager
async def probing_the_second(folder, kind="auth", *, is_first_due=False):
    """The first login is dead. One turn is trying the second again, and a message has come since."""
    async with with_fallbacks(folder, "second", BUZZ_ACP_AGENTS=2) as rig:
        await rig.ask()
        await rig.fail("auth")
        await rig.fail(kind)
        await rig.advance(100)
        await rig.fail("auth")
        await rig.advance(PROBE_SECONDS - 100)
        await rig.ask()
        await rig.advance(100 if is_first_due else 0)
        event = await rig.ask(channel=OTHER)
        assert models(rig)[3:] == ["second"]
        yield rig, event


@pytest.mark.parametrize("is_first_due", [False, True])
@pytest.mark.parametrize("kind", ["auth", "usage_limit"])
async def test_a_message_waits_for_the_probe_of_a_fallback(tmp_path, kind, is_first_due):
    async with probing_the_second(tmp_path, kind, is_first_due=is_first_due) as (rig, event):
        await rig.end()
        await rig.advance(10)
        if is_first_due:
            await rig.fail("auth")
        await rig.end()

        assert (models(rig)[-1], await rig.state(event)) == ("second", ("done", "answered"))


async def test_a_long_probe_holds_others_back_for_five_minutes(tmp_path):
    async with probing_the_second(tmp_path) as (rig, _):
        await rig.advance(300)

        assert rig.runs[4].plan.can_fall_back


@pytest.mark.parametrize(
    ("outcome", "model"),
    [
        (Cancelled(), "second"),
        (Failure(FailureKind.ERROR, ""), "second"),
        (Failure(FailureKind.AUTH, ""), None),
    ],
)
async def test_only_a_probe_that_finds_a_fault_sends_work_back_to_the_first(tmp_path, outcome, model):
    async with probing_the_second(tmp_path) as (rig, _):
        await rig.end(outcome)

        assert models(rig)[4] == model
