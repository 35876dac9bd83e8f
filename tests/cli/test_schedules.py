from gateway.model.schedule import ScheduleState
from gateway.store import roster
from tests.store.bench import START, Bench, hex_of
from tests.store.sample import add_schedule, restore
from tests.support.people import CHANNEL

REPEAT, ONCE, SUSPENDED = "aa1" * 4, "aa2" * 4, "bb3" * 4


def test_schedules_are_listed_soonest_first_with_their_text_as_text(cli, store):
    assert cli("schedules", "list") == "No schedules.\n"
    add_schedule(store, SUSPENDED, state=ScheduleState.SUSPENDED, due_at=0)
    add_schedule(store, REPEAT, text="Sum\x1b[2J up\nthe alerts")
    add_schedule(Bench(store.engine, "other"), ONCE, cron=None, due_at=START)

    once, repeat, suspended = cli("schedules", "list", "--json")

    assert [each["id"] for each in (once, repeat, suspended)] == [ONCE, REPEAT, SUSPENDED]
    assert repeat["repeats"] == "at 09:00 on Monday through Friday (Europe/Berlin)"
    assert (repeat["next_at"], repeat["channel"], repeat["creator"]) == (START + 60, CHANNEL, hex_of("owner"))
    assert (suspended["state"], suspended["next_at"]) == ("suspended", None)
    assert cli("schedules", "list", "--agent", "other", "--json") == [once]
    assert cli("schedules", "list").splitlines()[2].endswith("Sum[2J up the alerts")


def test_cancelling_takes_a_unique_prefix_and_tells_the_service(cli, store):
    for id in (REPEAT, ONCE):
        add_schedule(store, id)

    assert "Several schedules" in cli("schedules", "cancel", "aa", code=2)
    assert "no schedule ff" in cli("schedules", "cancel", "ff", code=1)
    assert "is a schedule that has never fired. It is to run at 09:00" in cli("why", REPEAT, code=1)
    assert cli("schedules", "cancel", "AA1") == f"Cancelled schedule {REPEAT}.\n"

    assert store.direct(roster.news, [store.agent])[0] == [store.agent]
    assert "already ended" in cli("schedules", "cancel", REPEAT, code=1)
    assert [each["id"] for each in cli("schedules", "list", "--json")] == [ONCE]


def test_a_store_of_the_released_format_is_asked_to_migrate(cli, tmp_path):
    restore("0001", tmp_path)

    assert "buzz-gateway migrate" in cli("schedules", "list", code=1)
    assert "no record" in cli("why", REPEAT, code=1)
