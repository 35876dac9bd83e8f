import base64
import os
from dataclasses import replace

import pytest

from gateway.tools.errors import ToolError
from gateway.tools.workspace import Workspace
from tests.support import images
from tests.support.person import Person
from tests.tools.chat import running_chat

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


@pytest.fixture
def workspace(tmp_path):
    for folder in (tmp_path / "work" / "sub", tmp_path / "work-beside"):
        folder.mkdir(parents=True)
        (folder / "file").write_text(folder.name)
    return Workspace(tmp_path / "work", (), None)


@pytest.mark.parametrize(
    ("name", "data", "link"), [("a [b].txt", b"a report", "[a _b_.txt]"), ("dot.png", PIXEL, "![image]")]
)
async def test_a_file_is_uploaded_and_posted_once(chat, name, data, link):
    (chat.workspace / name).write_bytes(data)

    result = await chat.do("upload_file", path=name, text="Here")
    await chat.do("upload_file", path=str(chat.workspace / name), text="Here")

    (event,) = await chat.posted()
    assert (event.content, event.value("imeta")) == (f"Here\n{link}({result['url']})", f"url {result['url']}")
    assert await chat.owner.download(result["url"]) == data
    assert (await chat.do("read_thread"))["messages"][0]["attachments"] == [result["url"]]


async def test_a_chart_goes_without_its_metadata_and_stays_attached_through_edits(chat):
    (chat.workspace / "chart.png").write_bytes(chart := images.samples()["chart.png"])
    result = await chat.do("upload_file", path="chart.png")
    for text in ("Sales", "Sales by month"):
        await chat.do("edit_message", message_id=result["message_ids"][0], text=text)

    (event,) = await chat.posted()
    assert [edit.attachments for edit in await chat.posted(40003)] == [event.attachments] * 2
    assert (await chat.do("read_thread"))["messages"][0]["attachments"] == [result["url"]]
    assert images.SECRET.encode() not in await chat.owner.download(result["url"])
    assert (chat.workspace / "chart.png").read_bytes() == chart


async def test_an_edit_repeats_the_files_of_the_newest_edit_even_if_a_replica_lacks_it(faulty_chat, relay):
    chat = faulty_chat
    (chat.workspace / "a.txt").write_text("a")
    event = await chat.stored(await chat.do("upload_file", path="a.txt"))
    agent = Person(chat.keys, relay.url)
    other = await agent.upload(PIXEL)
    previous = await agent.edit(event, "another file", [other])
    relay.faults.lag(lambda each: each.pubkey == chat.keys.pubkey)

    await chat.do("edit_message", message_id=event.id, text="new words")

    edit = relay.events(40003)[-1]
    assert (edit.attachments, edit.created_at > previous.created_at) == ([other], True)


async def test_the_store_and_the_settings_files_are_never_uploaded(relay, tmp_path):
    (mcp := tmp_path / "mcp.json").write_text(
        '{"mcpServers": {"a": {"command": "a", "env": {"NOTION": "x"}}}}'
    )
    settings = {"BUZZ_GATEWAY_WORKSPACE": tmp_path, "BUZZ_GATEWAY_MCP_CONFIG": mcp}
    async with running_chat(relay.url, tmp_path, **settings) as chat:
        secret = tmp_path / "agent.env"
        secret.write_text("API_KEY=1")
        await chat.server.close()
        await chat.open_server(replace(chat.agent.settings, secret_files=(secret,)))
        chat.server.scopes = {chat.scope: 1}
        store = list((tmp_path / "data").iterdir())

        for path in (secret, mcp, *store):
            assert "belongs to the gateway" in await chat.refusal("upload_file", path=str(path))
        (tmp_path / "notes").write_text(chat.keys.nsec, "utf-16")
        assert "another secret" in await chat.refusal("upload_file", path=str(tmp_path / "notes"))
        assert len(store) == 3
        assert "/upload" not in [request.path for request in relay.requests]


def test_only_regular_files_that_are_really_inside_are_read(workspace, tmp_path):
    root, outside = workspace.root, tmp_path / "work-beside"
    (root / "inner").symlink_to("sub/file")
    (root / "outer").symlink_to(outside / "file")
    (root / "door").symlink_to(outside)
    (root / "hard").hardlink_to(outside / "file")
    (root / "empty").touch()
    os.mkfifo(root / "pipe")

    assert workspace.read("inner", 3) == b"sub"
    for explanation, paths in {
        "Only files inside": ["../work-beside/file", str(outside / "file"), "outer", "door/file", ""],
        "hard-linked": ["hard"],
        "not a regular file": ["pipe", "sub"],
        "No such file": ["missing"],
        "not a valid path": ["a\0b"],
        "1 to 2 bytes": ["sub/file", "empty"],
    }.items():
        for path in paths:
            with pytest.raises(ToolError, match=explanation):
                workspace.read(path, 2)


@pytest.mark.parametrize("swapped", ["folder", "file", "hard link"])
def test_a_link_that_is_swapped_in_after_the_checks_is_not_read(workspace, tmp_path, monkeypatch, swapped):
    real_open, sub, outside = os.open, workspace.root / "sub", tmp_path / "work-beside"
    victim, target = (sub, outside) if swapped == "folder" else (sub / "file", outside / "file")

    def swap_then_open(name, *arguments, **options):
        if name == victim.name:
            victim.rename(workspace.root / "moved")
            (victim.hardlink_to if swapped == "hard link" else victim.symlink_to)(target)
        return real_open(name, *arguments, **options)

    monkeypatch.setattr(os, "open", swap_then_open)
    with pytest.raises(ToolError):
        workspace.read("sub/file", 100)


@pytest.mark.parametrize("closed", ["sub", "sub/file"])
def test_what_the_workers_user_could_not_read_is_not_read_for_it(workspace, closed):
    workspace = replace(workspace, reader=os.geteuid() + 1)
    for path in ("sub", "sub/file"):
        (workspace.root / path).chmod(0o755)
    assert workspace.read("sub/file", 100) == b"sub"

    (workspace.root / closed).chmod(0o700)
    with pytest.raises(ToolError, match="neither yours"):
        workspace.read("sub/file", 100)
