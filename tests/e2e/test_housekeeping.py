"""What the service does besides answering: pruning, logging dead letters and writing its status."""

from structlog.testing import capture_logs

from gateway.store import roster
from tests.support.waiting import until


def logged(logs, name):
    return [each for each in logs if each["event"] == name]


async def test_a_process_prunes_as_it_starts(chat):
    gateway = await chat.start()
    await gateway.reaches(chat.say(), "done")
    await gateway.stop()
    gateway.write("UPDATE turns SET started_at = 1, ended_at = 2")

    gateway = await chat.start()

    await until(lambda: not gateway.rows("SELECT id FROM turns"))


async def test_a_dead_letter_is_logged_whichever_stage_makes_it(chat):
    gateway = await chat.start()
    with capture_logs() as logs:
        await gateway.reaches(chat.say("[[error auth]]"), "dead")
        gateway.adjust(max_age=-5)
        await gateway.reaches(chat.say(), "dead")
        await until(lambda: len(logged(logs, "dead_letter")) == 2)

    assert [each["reason"] for each in logged(logs, "dead_letter")] == ["auth", "expired"]


async def test_a_status_that_cannot_be_written_is_logged_and_written_later(chat, monkeypatch):
    gateway = await chat.start()
    (member,) = gateway.fleet.members.values()
    monkeypatch.setattr(gateway.runner, "report", lambda: {"ready": "changed"})

    with capture_logs() as logs, monkeypatch.context() as broken:
        broken.setattr(roster, "change", lambda *_, **__: 1 / 0)
        await member.write_report(member.changed_report())
    await member.write_report(member.changed_report())

    assert logged(logs, "status_not_written")
    assert "changed" in gateway.rows("SELECT report FROM agents")[0]["report"]
