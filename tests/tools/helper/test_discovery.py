import json
import os
import select
import stat
import threading

import pytest

from gateway.tools.helper.advertisements import advertise
from gateway.tools.helper.catalog import find_tool
from gateway.tools.helper.connection import unix_connection
from gateway.tools.helper.errors import HelperError


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_advertise_writes_a_private_file_through_which_others_call(helper, serve, kind):
    assert helper("--advertise", connection=serve(kind).connection, umask=0).returncode == 0

    (file,) = helper.folder.iterdir()
    assert (mode(helper.folder.parent), mode(helper.folder), mode(file)) == (0o700, 0o700, 0o600)
    assert helper("who").stdout == "only {}\n"


def test_the_gateway_advertises_and_withdraws_in_process(helper, serve, monkeypatch):
    monkeypatch.setenv("HOME", str(helper.home))
    path = advertise(unix_connection(serve("unix").address, os.geteuid()))

    assert set(json.loads(path.read_text())) == {"url", "headers"}
    assert helper("who").stdout == "only {}\n"
    path.unlink()
    assert helper("who").stderr.startswith("No running Buzz")


def test_what_nobody_could_use_is_not_advertised(helper, serve, monkeypatch):
    monkeypatch.setenv("HOME", str(helper.home))

    assert helper("--advertise").returncode == 2
    with pytest.raises(HelperError, match="no session yet"):
        advertise(serve("http", session=None).connection)
    with pytest.raises(HelperError, match="another user"):
        advertise(unix_connection(helper.home / "socket", os.geteuid() + 1))
    assert not helper.folder.exists()


def test_a_loose_folder_is_tightened_and_a_link_is_refused(helper, serve):
    helper.publish(serve("unix").connection)
    helper.folder.chmod(0o777)

    assert helper("who").returncode == 0
    assert mode(helper.folder) == 0o700
    helper.folder.symlink_to(helper.folder.rename(helper.home / "elsewhere"))
    assert "not a folder of your own" in helper("who").stderr


def test_an_inherited_connection_wins_even_when_it_is_dead(helper, serve, kind):
    inherited, advertised = serve(kind, "inherited"), serve(kind, "advertised")
    helper.publish(advertised.connection)

    assert helper("who", connection=inherited.connection).stdout == "inherited {}\n"
    inherited.stop()
    assert helper("who", connection=inherited.connection).stderr.startswith("Could not reach Buzz: ")
    assert advertised.clients == []


def test_the_newest_server_wins_a_name_and_an_older_only_tool_is_reached(helper, serve):
    helper.publish(serve("unix", "oldest", ["who", "old"]).connection)
    helper.publish(serve("unix", "older", ["who"]).connection)
    helper.publish(serve("http", "newest", ["who"]).connection)

    tools = json.loads(helper("tools").stdout)

    assert [(tool["name"], tool["description"]) for tool in tools] == [("who", "newest"), ("old", "oldest")]
    assert helper("who").stdout == "newest {}\n"
    assert helper("old").stdout == "oldest {}\n"


def test_a_refused_advertisement_whose_address_nobody_holds_is_pruned(helper, serve, kind):
    server = serve(kind)
    file = helper.publish(server.connection)
    server.stop()

    done = helper("tools")

    assert (done.returncode, file.exists()) == (1, False)
    assert done.stderr.startswith("No running Buzz")


def test_a_404_and_a_missing_socket_are_pruned_quietly(helper, serve):
    live = helper.publish(serve("unix").connection)
    restarted = serve("http", "restarted")
    restarted.session = "another"
    helper.publish(restarted.connection)
    helper.publish(unix_connection(helper.home / "missing"))

    done = helper("who")

    assert (done.stdout, done.stderr) == ("only {}\n", "")
    assert list(helper.folder.iterdir()) == [live]


@pytest.mark.parametrize("status", [307, 401, 500])
def test_another_http_failure_keeps_the_file_and_reports_its_cause(helper, serve, status):
    server = serve("http")
    server.status = status
    file = helper.publish(server.connection)

    done = helper("tools")

    assert (done.returncode, file.exists(), len(server.clients)) == (1, True, 1)
    assert done.stderr == f"Could not reach Buzz: 127.0.0.1:{server.address[1]} answered HTTP {status}\n"


def test_a_failure_to_connect_keeps_the_file_and_is_reported_beside_the_result(helper, serve):
    helper.publish(serve("unix").connection)
    loop = helper.home / "loop"
    loop.symlink_to(loop)
    file = helper.publish(unix_connection(loop))

    done = helper("who")

    assert (done.returncode, done.stdout, file.exists()) == (0, "only {}\n", True)
    assert done.stderr.startswith("Could not reach Buzz: Too many levels of symbolic links")


def test_files_that_others_could_have_written_or_read_are_skipped(helper, serve):
    server = serve("unix")
    for loose in (0o620, 0o602, 0o640, 0o604):
        helper.publish(server.connection).chmod(loose)

    assert helper("who").stderr.startswith("No running Buzz")
    assert (server.clients, len(list(helper.folder.iterdir()))) == ([], 4)


def test_only_finished_regular_files_with_a_usable_connection_count(helper, serve):
    server, unopened = serve("unix"), serve("http", session=None)
    helper.publish(unopened.connection)
    helper.publish("{")
    draft = helper.publish(server.connection).rename(helper.folder / ".draft.json")
    (helper.folder / "link.json").symlink_to(draft)
    (helper.folder / "folder.json").mkdir(mode=0o700)
    os.mkfifo(helper.folder / "fifo.json", 0o600)

    assert helper("who").stderr.startswith("No running Buzz")
    assert server.clients == unopened.clients == []


def test_a_stalled_older_server_does_not_delay_a_newer_tool(helper, serve, kind):
    stalled, newer = serve(kind, "stalled"), serve(kind, "newer")
    asked = threading.Event()
    stalled.before_reply = lambda request: (asked.set(), stalled.released.wait())
    hung_up = []

    def note_whether_the_stall_was_waited_out(request):
        # Answering only once the older server is asked also proves that both are asked at once.
        asked.wait()
        hung_up.append(bool(select.select(stalled.clients, [], [], 0)[0]))

    newer.before_reply = note_whether_the_stall_was_waited_out
    helper.publish(stalled.connection)
    helper.publish(newer.connection)

    done = helper("who")

    assert (done.stdout, done.stderr, hung_up) == ("newer {}\n", "", [False, False])


def test_a_slow_newer_server_still_wins_its_name(helper, serve):
    older, newer = serve("unix", "older"), serve("unix", "newer")
    newer.stall("tools/list")
    older.after_client = newer.released.set
    helper.publish(older.connection)
    helper.publish(newer.connection)

    assert helper("who").stdout == "newer {}\n"


def test_a_newer_server_that_never_answers_is_given_up_on_and_kept(helper, serve, monkeypatch):
    monkeypatch.setenv("HOME", str(helper.home))
    monkeypatch.setattr("gateway.tools.helper.server.ANSWER_SECONDS", 0.05)
    stalled = serve("unix")
    stalled.stall("tools/list")
    file = helper.publish(stalled.connection)

    with pytest.raises(HelperError, match=r"^Could not reach Buzz: .*(timed out|in time)"):
        find_tool(None, "who")
    assert file.exists()
