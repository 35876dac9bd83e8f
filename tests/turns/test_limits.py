import pytest

from gateway.model.reasons import Wait
from gateway.store.spending import DAY_SECONDS, Spent
from gateway.turns.limits import Throttle, login_of
from tests.support.agent import agent_settings


def throttle(spent=None, limited_until=None, **env):
    made = Throttle(agent_settings(**env), paused=False, limited_until=limited_until)
    made.note_spent(spent or Spent(), now=100)
    return made


@pytest.mark.parametrize("budget", ["TURNS", "TOKENS", "USD"])
def test_a_spent_budget_holds_until_midnight(budget):
    env = {f"BUZZ_GATEWAY_DAILY_{budget}": 3}
    spent = throttle(Spent(3, 3, 3), **env)

    assert throttle(Spent(2, 2, 2.99), **env).waiting(now=100) is None
    assert spent.waiting(now=DAY_SECONDS - 1) == (Wait.BUDGET, DAY_SECONDS)
    assert spent.waiting(now=DAY_SECONDS) is None


def test_running_turns_count_against_the_budget_of_turns():
    nearly = throttle(Spent(turns=1), BUZZ_GATEWAY_DAILY_TURNS=3)

    assert [nearly.allows_another(running=count, now=100) for count in range(3)] == [True, True, False]


def test_a_limit_that_another_agent_found_lifted_ends_within_ten_seconds():
    limited = throttle(limited_until=500)
    assert limited.waiting(now=100) == (Wait.USAGE_LIMIT, 500)

    assert limited.follow_login(None, now=100)
    assert limited.waiting(now=110) is None


def test_agents_share_a_login_only_with_the_same_credentials():
    def login(key, **env):
        return login_of(agent_settings(ANTHROPIC_API_KEY=key, **env))

    assert login("a") == login("a", BUZZ_ACP_MODEL="large") != login("b")
