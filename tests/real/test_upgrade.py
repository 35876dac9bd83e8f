"""The released 0.1.0, taken from the repository's history, while its store is upgraded under it."""

import subprocess
from pathlib import Path

import pytest

from tests.support.gateway import BIN, Gateway
from tests.support.postgres import database_url, postgres  # noqa: F401
from tests.support.waiting import until

RELEASE = "dd41f89"

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment that makes `buzz-gateway` run the release."""
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", RELEASE, "gateway"]
    taken = subprocess.run(archive, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    if taken.returncode:
        pytest.skip("this checkout lacks the release's commit")
    subprocess.run(["tar", "-x"], input=taken.stdout, cwd=folder, check=True)
    environ = {"PYTHONPATH": str(folder)}
    assert b"migrate" not in subprocess.check_output([BIN / "buzz-gateway", "--help"], env=environ)
    return environ


async def test_the_release_answers_through_an_upgrade_and_hands_its_work_over(
    chat,
    release,
    tmp_path,
    database_url,  # noqa: F811
):
    store = {"BUZZ_GATEWAY_DATA_DIR": tmp_path / "data", "BUZZ_GATEWAY_DATABASE_URL": database_url}
    old = await chat.start(process=True, **release, **store)
    commands = Gateway(
        old.folder, {name: value for name, value in old.environ.items() if name not in release}
    )
    questions = []

    async def ask(times):
        for _ in range(times):
            questions.append(chat.say())
            await chat.answer(questions[-1], timeout=30)

    await ask(7)  # By now the server has prepared the release's statements.
    assert (await commands.json("status"))["agents"][0]["served"]
    questions.append(running := chat.say(f"[[wait {tmp_path}/go]]"))
    await old.prompted(running)

    assert (await commands.json("migrate"))["old_format"] == "0001"

    (tmp_path / "go").touch()
    await chat.answer(running)
    await ask(3)
    questions.append(unfinished := chat.say(f"[[wait {tmp_path}/again]]"))
    await old.prompted(unfinished)
    if database_url:
        new = await chat.start(process=True, home="new", **store)
    await old.stop()
    if not database_url:
        new = await chat.start(process=True, home="new", **store)
    (tmp_path / "again").touch()
    await chat.answer(unfinished, timeout=60)
    await until(new.is_ready)
    await new.stop()

    assert [len(chat.answers(question)) for question in questions] == [1] * len(questions)
    assert [line for line in old.logs() + new.logs() if line["level"] == "error"] == []
