import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.model.outcome import Completed, Failure, FailureCause, FailureKind, StopReason
from gateway.model.plan import SavedSession, TurnReport
from gateway.model.reasons import Dead, Done
from gateway.model.states import Trust
from gateway.outbox import notices
from gateway.turns.fate import AwaitReset, Finish, decide_fate, fate_of_answer, retry_delay
from tests.support.agent import agent_settings
from tests.turns.rig import asked, plan_for, running_rig

SETTINGS = agent_settings(BUZZ_ACP_MAX_TURN_DURATION=7200)
RAW = "https://provider.example/?key=sk-secret"
RETRIED = ["error", "idle_timeout", "worker_exit", "context", "session_lost"]


def failing(kind, *attempts, reset_at=None, chance=0.5):
    batch = [asked(seq, attempts=count) for seq, count in enumerate(attempts or [0])]
    failure = Failure(FailureKind(kind), RAW, reset_at)
    report = TurnReport(outcome=failure, model="large", login_hint="run `x login`")
    return decide_fate(plan_for(SETTINGS, batch), report, now=1000, chance=chance)


@pytest.mark.parametrize(
    ("outcome", "has_posted", "is_repeat", "fate"),
    [
        (Completed(" Yes.\n"), False, False, Finish(Done.ANSWERED, "Yes.")),
        (Completed("Yes."), True, False, Finish(Done.ANSWERED, "Yes.")),
        (Completed("Yes."), True, True, Finish(Done.ANSWERED_ITSELF)),
        (Completed(""), True, False, Finish(Done.ANSWERED_ITSELF)),
        (Completed("", declined=True), False, False, Finish(Done.NO_REPLY)),
        (Completed("Say NO_REPLY"), False, False, Finish(Done.ANSWERED, "Say NO_REPLY")),
        (Completed(" "), False, False, Finish(Done.EMPTY, None, Done.EMPTY.notice)),
        (Completed("No", StopReason.REFUSAL), False, False, Finish(Done.REFUSAL, "No", Done.REFUSAL.notice)),
        (
            Completed("", StopReason.TOKEN_LIMIT),
            True,
            False,
            Finish(Done.TOKEN_LIMIT, None, Done.TOKEN_LIMIT.notice),
        ),
    ],
)
def test_a_completed_turn_is_done(outcome, has_posted, is_repeat, fate):
    assert fate_of_answer(outcome, [asked()], has_posted=has_posted, is_repeat=is_repeat) == fate


@pytest.mark.parametrize("stop", StopReason)
def test_only_a_person_is_told_of_an_incomplete_answer(stop):
    batch = [asked(trust=Trust.SIBLING, from_agent=True), asked(trust=Trust.WORKFLOW)]

    assert fate_of_answer(Completed("", stop), batch, has_posted=False, is_repeat=False).notice is None


@pytest.mark.parametrize(
    ("kind", "reason", "words"),
    [
        ("auth", Dead.AUTH, "`x login`"),
        ("model", Dead.MODEL, "`large`"),
        ("setup", Dead.SETUP, "`buzz-gateway doctor`"),
        ("turn_cap", Dead.TIMEOUT, "2 hours"),
    ],
)
def test_what_a_retry_cannot_mend_is_dead_at_once(kind, reason, words):
    fate = failing(kind)

    assert (fate.reason, fate.error) == (reason, RAW)
    assert words in fate.notice
    assert RAW not in fate.notice


@pytest.mark.parametrize(("reset_at", "until"), [(5000, 5000), (None, 1900), (990, 1060)])
def test_a_usage_limit_waits_even_on_the_last_attempt(reset_at, until):
    assert failing("usage_limit", 10, reset_at=reset_at) == AwaitReset(until, RAW)


@pytest.mark.parametrize("kind", RETRIED)
def test_ten_retries_double_to_five_minutes_with_two_notices(kind):
    fates = [failing(kind, attempts) for attempts in range(11)]

    assert [fate.delays.get(0) for fate in fates] == [5, 10, 20, 40, 80, 160, 300, 300, 300, 300, None]
    first_two = [notices.STALLED, None] if kind == "idle_timeout" else [None, notices.RETRYING]
    assert [fate.notice for fate in fates] == [*first_two, *[None] * 8, Dead.EXHAUSTED.notice]
    assert fates[0].worker_exited == (kind == "worker_exit")


@pytest.mark.parametrize(
    ("failure", "is_kept"),
    [
        (Failure(FailureKind.WORKER_EXIT, RAW), False),
        (Failure(FailureKind.IDLE_TIMEOUT, RAW), False),
        (Failure(FailureKind.IDLE_TIMEOUT, RAW, cause=FailureCause.NETWORK), True),
    ],
)
async def test_a_session_that_takes_its_worker_down_twice_is_not_resumed_again(tmp_path, failure, is_kept):
    async with running_rig(tmp_path) as rig:
        await rig.ask()
        for _ in range(2):
            await rig.end(failure, session=SavedSession("s", rig.runs[-1].plan.setup, 0))
            await rig.advance(60)

        assert [run.plan.session is not None for run in rig.runs] == [False, True, is_kept]


@given(st.integers(1, 10**6))
def test_jitter_is_a_fifth_either_way(failures):
    middle = retry_delay(5, failures, chance=0.5)

    assert retry_delay(5, failures, chance=0) == pytest.approx(0.8 * middle)
    assert retry_delay(5, failures, chance=1) == pytest.approx(1.2 * middle)


def test_each_message_of_a_batch_has_its_own_attempts():
    assert failing("error", 10, 0, 3).delays == {1: 5, 2: 40}
