import pytest

from gateway.model.budget import DAY_SECONDS, day_of
from gateway.model.outcome import Usage
from gateway.model.reasons import Wait
from gateway.store import spending
from gateway.turns.limits import login_of
from tests.support.agent import agent_settings
from tests.turns.rig import running_rig


@pytest.mark.parametrize("budget", ["TURNS", "TOKENS", "USD"])
async def test_a_spent_budget_holds_until_midnight(tmp_path, budget):
    async with running_rig(tmp_path, **{f"BUZZ_GATEWAY_DAILY_{budget}": 3}) as rig:
        for _ in range(3):
            await rig.ask()
            await rig.end(usage=Usage(total_tokens=1, cost_usd=1))
        await rig.ask()
        midnight = (day_of(rig.clock.now()) + 1) * DAY_SECONDS

        await rig.advance(midnight - 1 - rig.clock.now())
        assert (len(rig.runs), await rig.do(rig.limits.waiting)) == (3, (Wait.BUDGET, midnight))
        await rig.advance(1)
        assert len(rig.runs) == 4


async def test_running_turns_count_against_the_budget_of_turns(tmp_path):
    async with running_rig(tmp_path, BUZZ_GATEWAY_DAILY_TURNS=3, BUZZ_ACP_AGENTS=4) as rig:
        await rig.ask()
        await rig.end()
        for digit in "234":
            await rig.ask(channel=f"{digit * 8}-2222-4222-8222-222222222222")

        assert len(rig.runs) == 3


async def test_a_usage_limit_is_waited_out_and_then_probed(tmp_path):
    async with running_rig(tmp_path) as rig:
        await rig.ask()
        await rig.fail("usage_limit", reset_at=rig.clock.now() + 500)

        await rig.advance(499)
        assert (len(rig.runs), len(await rig.posts("notice"))) == (1, 1)
        await rig.advance(1)
        assert rig.runs[1].plan.is_probe
        await rig.end()
        assert await rig.rows("SELECT * FROM usage_limits") == []


async def test_a_limit_that_a_fast_clock_dated_ends_when_it_is_put_right_and_ages_nothing(tmp_path):
    async with running_rig(tmp_path) as rig:
        event = await rig.ask()
        await rig.advance(365 * DAY_SECONDS)
        await rig.fail("usage_limit", reset_at=rig.clock.now() + 500)
        await rig.advance(1 - 365 * DAY_SECONDS)
        await rig.ask()

        assert await rig.state(event) == ("running", None)
        assert await rig.rows("SELECT min(aged_from) FROM inbox") == [(rig.clock.now() - 1,)]


async def test_a_limit_that_another_agent_found_lifted_ends_within_ten_seconds(tmp_path):
    async with running_rig(tmp_path) as rig:
        await rig.ask()
        await rig.fail("usage_limit", reset_at=rig.clock.now() + 500)

        await rig.do(spending.lift_limit, rig.runs[0].plan.login)
        await rig.advance(10)

        assert not rig.runs[1].plan.is_probe


def test_agents_share_a_login_only_with_the_same_credentials():
    def login(key, **env):
        return login_of(agent_settings(ANTHROPIC_API_KEY=key, **env).programs[0], None)

    assert login("a") == login("a", BUZZ_ACP_MODEL="large") != login("b")


async def test_a_notice_tells_the_time_in_the_agents_zone_and_the_budget_ends_in_utc(tmp_path):
    async with running_rig(tmp_path, BUZZ_GATEWAY_DAILY_TURNS=1, BUZZ_GATEWAY_TIMEZONE="asia/tokyo") as rig:
        await rig.ask()
        await rig.end()
        await rig.ask()
        await rig.advance(1)

        assert "waits until 2027-01-16 09:00 JST" in (await rig.posts("notice"))[0]
