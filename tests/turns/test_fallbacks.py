import pytest

from gateway.model.outcome import Cause, Failure, FailureKind
from gateway.model.reasons import Wait
from gateway.turns.fate import PROBE_SECONDS
from tests.turns.rig import running_rig

OUTAGE = Failure(FailureKind.ERROR, "529", cause=Cause.OVERLOAD)


def with_fallbacks(folder, *models):
    for model in models:
        (folder / f"{model}.env").write_text(f"BUZZ_ACP_MODEL={model}\n")
    return running_rig(folder, BUZZ_GATEWAY_FALLBACKS=",".join(f"{folder}/{each}.env" for each in models))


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
