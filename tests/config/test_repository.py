import json

from gateway.config.summary import summarise
from gateway.model.screen import SCREEN
from tests.config.loading import agent, configuration, problems, write
from tests.support.people import CHANNEL

URL = "https://ann:a-long-password@host.example/app.git"


def test_a_repository_gives_each_thread_a_session_and_a_channel_file_can_take_it_away():
    folder = write("channels/talk.env", f"BUZZ_ACP_CHANNELS={CHANNEL}\r\nBUZZ_GATEWAY_REPOSITORY=\r\n").parent

    settings = agent(BUZZ_GATEWAY_REPOSITORY=URL, BUZZ_GATEWAY_CHANNELS_DIR=str(folder))
    talk = settings.for_channel(CHANNEL)

    assert (settings.repository.remote.url, settings.session_policy) == (
        "https://host.example/app.git",
        "thread",
    )
    assert (talk.repository, talk.session_policy) == (None, "channel")


def test_a_password_in_its_url_reaches_no_worker_summary_or_post_and_does_not_name_the_folder():
    loaded = configuration(write("a.env", f"BUZZ_GATEWAY_REPOSITORY={URL}"), BUZZ_GATEWAY_PASS_ENV="*")
    (settings,) = loaded.agents

    assert "a-long-password" not in json.dumps([summarise(loaded), dict(settings.worker_env), repr(settings)])
    assert SCREEN.mask("a-long-password") == "***"
    assert (
        agent(BUZZ_GATEWAY_REPOSITORY=URL.replace("long", "new")).repository.folder
        == settings.repository.folder
    )


def test_a_bad_address_is_refused_with_its_line():
    (problem,) = problems(write("a.env", "\nBUZZ_GATEWAY_REPOSITORY=--upload-pack=x"))

    assert "line 2" in problem
    assert "Give an https://" in problem
