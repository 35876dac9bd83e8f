import re
from pathlib import Path

import pytest

from gateway.model.repository import Checkout, Remote, RepositoryFolder

OWNER = "a" * 64


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("HTTPS://ann:secret@Host.Example/Team/app.git/", "https://host.example/Team/app.git"),
        ("ssh://git@host.example:2222/app", "ssh://git@host.example:2222/app"),
        ("git@host.example:team/app.git", "git@host.example:team/app.git"),
        ("file:///srv/my%20app/", "/srv/my app"),
        ("app", str(Path("app").absolute())),
    ],
)
def test_each_form_of_address_is_taken(text, url):
    remote = Remote.parse(text)

    assert remote.url == url
    assert "secret" not in repr(remote)


@pytest.mark.parametrize(
    "text",
    [
        *("--upload-pack=x", "ext::sh -c x", "ssh://-oOption/app", "git@-oOption:app", "host:-x", "a\nb"),
        *("ftp://host/app", "https://", "https://host", "https://host:port/app", "ssh://a:secret@host/app"),
        "file:///%00",
    ],
)
def test_what_is_no_address_is_refused_without_being_quoted(text):
    with pytest.raises(ValueError, match=r"Give an|Use a key") as refusal:
        Remote.parse(text)

    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "is_hosted"),
    [
        (f"https://relay.example/git/{OWNER}/app", True),
        (f"https://relay.example:443/git/{OWNER}/app.git", True),
        (f"https://relay.example.other.example/git/{OWNER}/app", False),
        (f"https://relay.example:4430/git/{OWNER}/app", False),
        (f"http://relay.example/git/{OWNER}/app", False),
    ],
)
def test_only_the_agents_own_relay_counts_as_buzz(url, is_hosted):
    assert Remote.parse(url).address_on("https://relay.example") == (
        f"30617:{OWNER}:app" if is_hosted else None
    )


def test_a_branch_differs_by_thread_and_key_and_names_no_channel():
    folder, channel = RepositoryFolder(Path("/data")), "0b1c2d3e-0000-4000-8000-000000000000"
    conversations = [channel, f"{channel}/{'1' * 64}", f"{channel}/{'1' * 63}2"]

    branches = {
        Checkout.of(folder, each, agent="my..agent.lock", pubkey=key).branch
        for each in conversations
        for key in "ab"
    }

    assert len(branches) == 6
    assert all(re.fullmatch("buzz/my--agent-lock/(1{8})?[0-9a-f]{12}", each) for each in branches)
