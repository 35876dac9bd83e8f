import hashlib

import pytest

from gateway.model.message import Destination, Purpose
from gateway.model.outcome import AnswerFile, Completed
from gateway.outbox import attaching
from gateway.outbox.compose import compose
from gateway.relay.budget import Lane
from tests.outbox.scene import scene_on

LONG = "".join(f"Paragraph {number}.\n\n" for number in range(100_000)).strip()
NOTES = AnswerFile("notes.txt", "text/plain", b"Some notes.")


@pytest.fixture
async def scene(relay, tmp_path, monkeypatch):
    monkeypatch.setattr(attaching, "_RETRY_SECONDS", 0)
    async with scene_on(relay.url, tmp_path, connected=False) as scene:
        yield scene


async def posted(scene, outcome, max_bytes=10**7):
    relay = scene.agent.relay
    outcome, tags = await attaching.attach(relay, outcome, max_bytes=max_bytes)
    post = compose(
        relay.identity, Purpose.REPLY, outcome.answer, Destination(scene.channel), attachments=tags
    )
    for part in post.parts:
        await relay.publish(part, Lane.REPLY)
    return post.parts


async def attached_to(scene, part):
    (url,) = (value.removeprefix("url ") for value in part.values("imeta"))
    assert url in part.content
    name = url.rpartition("/")[2]
    return await scene.agent.relay.bridge.download(f"/media/{name}", name[:64], max_bytes=10**7)


@pytest.mark.parametrize("text", ["See:", ""])
async def test_an_answers_file_is_attached_even_after_a_passing_failure(scene, relay, text):
    relay.faults.fail_http(500, path="/upload", times=1)
    (part,) = await posted(scene, Completed(text, files=(NOTES,)))

    assert part.content.startswith(f"{text}\n\n[notes.txt](".lstrip())
    assert await attached_to(scene, part) == NOTES.data


@pytest.mark.parametrize(
    ("status", "max_bytes", "why"),
    [(415, 100, "refused it"), (500, 100, "not working"), (None, 5, "over 5 bytes"), (None, 0, "cannot be")],
)
async def test_the_answer_says_what_could_not_be_attached(scene, relay, status, max_bytes, why):
    if status:
        relay.faults.fail_http(status, path="/upload", message="no")
    (part,) = await posted(scene, Completed("See:", files=(NOTES,)), max_bytes)

    assert part.content.startswith("See:\n\n⚠️ I could not attach `notes.txt`: ")
    assert (why in part.content, part.values("imeta")) == (True, [])


async def test_past_a_few_posts_the_rest_of_an_answer_is_an_attachment(scene):
    *first, last = await posted(scene, Completed(LONG))

    assert len(first) < attaching.MAX_POSTS
    assert not any(part.values("imeta") for part in first)
    shown = [*(part.content for part in first), last.content.partition("📎")[0]]
    whole = " ".join([*shown, (await attached_to(scene, last)).decode()])
    assert digest(whole) == digest(LONG)


async def test_without_a_media_store_a_long_answer_is_posted_whole(scene):
    parts = await posted(scene, Completed(LONG[:400_000]), max_bytes=0)

    assert digest(" ".join(part.content for part in parts)) == digest(LONG[:400_000])


def digest(text):
    return hashlib.sha256(" ".join(text.split()).encode()).hexdigest()
