"""Telling whether an agent has already posted its answer itself."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

from gateway.agent import Agent
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId
from gateway.nostr.markers import POST_TAG
from gateway.relay.budget import Lane
from gateway.relay.errors import RelayError

_LOOK_SECONDS = 5.0
_SHORT = 160
_PROGRESS = re.compile(
    r"(\.\.\.|…)\W*$|\b(working|looking|checking|investigating|starting|picking|on it|let me|i'?ll|i will|"
    r"moment|hold on|hang on|progress|stand by)\b",
    re.IGNORECASE,
)
_REPORT = re.compile(
    r"^\W*(done\W*$|(i('ve| have)? |(message|reply|answer) )?(posted|sent|replied))", re.IGNORECASE
)


def is_same(answer: str, posted: str) -> bool:
    """Whether the post says all that the answer does. A post that opens with a mention still counts."""
    answer, posted = (" ".join(text.casefold().split()) for text in (answer, posted))
    return bool(answer) and (answer == posted or (posted.startswith("@") and posted.endswith(" " + answer)))


def is_answered_by(answer: str, posts: Sequence[str]) -> bool:
    """For posts that an agent signed itself, as buzz-acp's prompts tell it to.

    Such an agent's last words are a report on its post, in any wording. So a post is taken for the answer
    unless it reads as a progress line.
    """
    if any(is_same(answer, post) or len(post) > _SHORT or not _PROGRESS.search(post) for post in posts):
        return True
    return bool(posts) and len(answer) <= _SHORT and bool(_REPORT.search(answer))


async def self_signed_posts(agent: Agent, channel: ChannelId, *, since: float) -> list[Event]:
    """What a worker that has the key wrote in a channel. Nothing, if the relay does not say in time."""
    me = agent.identity.pubkey
    query = {"kinds": list(kinds.CHAT), "authors": [me], "#h": [channel], "since": int(since), "limit": 100}
    with contextlib.suppress(RelayError, TimeoutError):
        async with asyncio.timeout(_LOOK_SECONDS):
            events = await agent.relay.query([query], Lane.REPLY)
            return [event for event in events if event.pubkey == me and not event.value(POST_TAG)]
    return []
