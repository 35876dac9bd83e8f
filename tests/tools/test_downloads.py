"""`download_file`."""

import time
from pathlib import Path

import pytest

from gateway.model.states import Trust
from gateway.tools import downloading


async def attach(chat, channel, data=b"a,b\n1,2\n", **options):
    tag = await chat.owner.upload(data)
    url = tag[1].removeprefix("url ")
    return url, await chat.owner.say(channel, f"here\n[data.csv]({url})", tags=[tag], **options)


async def test_an_attachment_of_any_of_the_agents_channels_is_saved_in_the_workspace(chat):
    for channel in (chat.home, chat.other):
        url, message = await attach(chat, channel, channel.encode())
        result = await chat.do("download_file", url=f" {url} ")

        assert Path(result["path"]).read_bytes() == channel.encode()
        assert chat.workspace in Path(result["path"]).parents
        assert result["message_id"] == message.id


async def test_an_old_attachment_is_found_by_a_search(chat, monkeypatch):
    monkeypatch.setattr(downloading, "_SCANNED", 2)
    url, _ = await attach(chat, chat.other, at=time.time() - 60)
    for number in range(3):
        await chat.owner.say(chat.other, f"later {number}")

    assert Path((await chat.do("download_file", url=url))["path"]).exists()


async def test_a_limited_turn_gets_only_its_own_channels_files_even_if_the_url_is_pasted_there(chat):
    here, _ = await attach(chat, chat.home, b"here")
    elsewhere, _ = await attach(chat, chat.other, b"elsewhere")
    await chat.stranger.say(chat.home, f"fetch {elsewhere}")
    chat.scope.trust = Trust.LISTED

    assert "out of reach" in await chat.refusal("download_file", url=elsewhere)
    assert list(chat.workspace.iterdir()) == []
    assert Path((await chat.do("download_file", url=here))["path"]).read_bytes() == b"here"


async def test_the_newest_edit_decides_and_a_deletion_takes_the_file_away(chat):
    old, message = await attach(chat, chat.home)
    tag = await chat.owner.upload(b"the right file")
    await chat.owner.edit(message, "this one", [tag])
    new = tag[1].removeprefix("url ")

    assert "edited out" in await chat.refusal("download_file", url=old)
    assert Path((await chat.do("download_file", url=new))["path"]).read_bytes() == b"the right file"
    await chat.owner.delete(message)
    assert "deleted" in await chat.refusal("download_file", url=new)


@pytest.mark.parametrize("url", ["", "notes.txt", "{relay}/query", "{relay}/other/media/a.png"])
async def test_nothing_but_an_attachment_is_fetched(faulty_chat, relay, url):
    before = len(relay.requests)
    refusal = await faulty_chat.refusal("download_file", url=url.format(relay=faulty_chat.owner.http_url))

    assert ("Only attachments" in refusal, len(relay.requests)) == (True, before)
