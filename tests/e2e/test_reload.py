"""A change of settings applies to the next turn, access at once, and no job is cut short."""

import pytest

from gateway.nostr.identity import Identity
from gateway.nostr.memory import memory_event
from tests.support.gateway import agent_variables
from tests.support.people import AGENT, OWNER, STRANGER, keys_for
from tests.support.waiting import until

ANN = keys_for("ann")
IDENTITY = agent_variables()
LISTING = {"BUZZ_ACP_RESPOND_TO": "allowlist", "BUZZ_ACP_RESPOND_TO_ALLOWLIST": STRANGER.pubkey}


class Operator:
    """Keeps AGENT's settings in a file."""

    def __init__(self, chat, folder):
        self._chat = chat
        self._file = folder / "agents" / "default.env"
        self._file.parent.mkdir()
        self._file.touch(0o600)

    def _write(self, variables):
        self._file.write_text("".join(f"{k}='{v}'\n" for k, v in (IDENTITY | variables).items()))

    async def start(self, *, as_folder=False, **variables):
        self._write(variables)
        source = {"BUZZ_GATEWAY_AGENTS_DIR": self._file.parent} if as_folder else {"env_files": [self._file]}
        self._gateway = await self._chat.start(keys=None, **source)
        return self._gateway

    async def reload(self, **variables):
        self._write(variables)
        await self._gateway.reload()


@pytest.fixture
def operator(chat, tmp_path):
    return Operator(chat, tmp_path)


def choices(gateway, name):
    return [
        each["value"] for each in gateway.received("session/set_config_option") if each["configId"] == name
    ]


async def test_access_applies_at_once_and_the_rest_at_the_next_turn_on_the_same_worker(
    chat, operator, tmp_path
):
    gateway = await operator.start()
    job = chat.say(f"[[wait {tmp_path}/go]]")
    await gateway.prompted(job)
    held = chat.say("hello", STRANGER, channel=chat.relay.create_channel(STRANGER, owner=OWNER, bots=[AGENT]))
    await gateway.reaches(held, "held")

    await operator.reload(**LISTING, BUZZ_ACP_MODEL="large", BUZZ_ACP_PERMISSION_MODE="plan")

    await gateway.reaches(held, "queued")
    assert choices(gateway, "model") == []
    (tmp_path / "go").touch()
    await chat.answer(job)
    await chat.answer(held)
    assert (choices(gateway, "model"), choices(gateway, "mode")[-1]) == (["large"], "plan")
    assert (len(gateway.prompts()), len(gateway.received("initialize"))) == (2, 1)


async def test_a_worker_is_replaced_only_when_its_turn_and_its_background_work_have_ended(
    chat, operator, tmp_path
):
    other = chat.relay.create_channel(owner=OWNER, bots=[AGENT])
    gateway = await operator.start()
    job = chat.say(f"[[wait {tmp_path}/go]] [[say Building.]] [[background {tmp_path}/done]] [[say Passed.]]")
    await gateway.prompted(job)

    await operator.reload(SCRIPTED_REPLY="anew")
    (tmp_path / "go").touch()

    await chat.answer(job)
    assert (await chat.answer(chat.say(channel=other))).content == "anew"
    assert (await chat.answer(chat.say("how is it going?"))).content.startswith("answered")
    (tmp_path / "done").touch()
    await until(lambda: [each.content for each in chat.answers(job)] == ["Building.", "Passed."])
    await until(lambda: gateway.runner.pool.worker_count == 1)
    assert (await chat.answer(chat.say())).content == "anew"
    assert (chat.notices(), len(gateway.received("initialize"))) == ([], 2)


async def test_the_pool_grows_and_shrinks_around_running_turns(chat, operator, tmp_path):
    other = chat.relay.create_channel(owner=OWNER, bots=[AGENT])
    gateway = await operator.start()
    jobs = [chat.say(f"[[wait {tmp_path}/go]]", channel=channel) for channel in (chat.channel, other)]
    await gateway.prompted(jobs[0])

    await operator.reload(BUZZ_ACP_AGENTS=2)
    await gateway.prompted(jobs[1])
    await operator.reload(BUZZ_ACP_AGENTS=1)
    (tmp_path / "go").touch()

    for job in jobs:
        await chat.answer(job)
    await until(lambda: gateway.runner.pool.worker_count == 1)
    assert (len(gateway.prompts()), len(gateway.received("initialize"))) == (2, 2)


async def test_a_restart_for_another_owner_waits_for_the_running_turn(chat, operator, tmp_path):
    gateway = await operator.start()
    job, runner = chat.say(f"[[wait {tmp_path}/go]]"), gateway.runner
    await gateway.prompted(job)

    await operator.reload(**agent_variables(owner=STRANGER))
    former, current = chat.say("!pause"), chat.say("hello", STRANGER)

    await gateway.reaches(current, "queued")
    assert "needs a restart" in runner.report()["warnings"][-1]
    (tmp_path / "go").touch()
    await chat.answer(job)
    await chat.answer(current)
    assert gateway.runner is not runner
    assert (len(gateway.prompts()), chat.notices(former)) == (2, [])


@pytest.mark.parametrize("as_folder", [False, True])
async def test_a_broken_reload_takes_access_away_and_gives_none(chat, operator, as_folder):
    chat.relay.add_member(chat.channel, ANN, "member")
    for person in (ANN, STRANGER):
        chat.relay.inject(Identity(person).sign(0, "{}", []))
    gateway = await operator.start(as_folder=as_folder, **LISTING)
    edited = LISTING | {"BUZZ_ACP_RESPOND_TO_ALLOWLIST": ANN.pubkey}

    await operator.reload(**edited, BUZZ_ACP_IDLE_TIMEOUT="10 minutes")
    refused = [chat.say("hello", person) for person in (STRANGER, ANN)]
    for each in refused:
        await gateway.reaches(each, "refused")
    assert "reload failed" in gateway.runner.report()["warnings"][0]
    await operator.reload(**edited)

    await chat.answer(chat.say("and now?", ANN))
    assert (chat.answers(refused[0]), gateway.runner.report()["warnings"]) == ([], [])


async def test_a_session_that_holds_the_memory_is_not_resumed_without_it(chat):
    chat.relay.inject(memory_event(Identity(AGENT), OWNER.pubkey, "The code word is plum.", None))
    for switch in (False, False, True):
        gateway = await chat.start(SCRIPTED_RESUME=1, BUZZ_ACP_NO_MEMORY=switch)
        await chat.answer(chat.say())
        await gateway.stop()

    assert ["plum" in str(each) for each in gateway.received("session/new")] == [True, False]
    assert len(gateway.received("session/resume")) == 1


async def test_the_next_turn_runs_in_the_sandbox_and_under_the_egress_that_a_reload_sets(
    chat, operator, sandbox, tmp_path
):
    (tmp_path / "outside").write_text("outside")
    look = f"[[sh cat {tmp_path}/outside 2>/dev/null; echo $no_proxy]]"
    await operator.start(as_folder=True)
    assert (await chat.answer(chat.say(look))).content == "outside"

    for egress, direct in (("public", "127.0.0.1,localhost"), ("any", "127.0.0.1")):
        await operator.reload(SCRIPTED_LOG="/dev/null", BUZZ_GATEWAY_EGRESS=egress, **sandbox)
        assert (await chat.answer(chat.say(look))).content == direct
