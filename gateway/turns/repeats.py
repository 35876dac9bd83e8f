"""Telling whether an agent has already posted its answer itself."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

from gateway.model.message import Message
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId
from gateway.nostr.markers import POST_TAG
from gateway.nostr.threads import thread_of, under
from gateway.outbox.agent import Agent
from gateway.relay.budget import Lane
from gateway.relay.errors import RelayError

_LOOK_SECONDS = 5.0
_SHORT = 160
_PROGRESS = re.compile(
    r"(\.\.\.|…)\W*$|\b(working|looking|checking|investigating|starting|picking|on it|let me|i'?ll|i will|"
    r"running|about to|moment|hold on|hang on|progress|stand by)\b",
    re.IGNORECASE,
)
_LONGEST_REPORT = 400
_REPORT = re.compile(
    r"^\W*(done\W+)?(I('ve| have)? )?(replied|responded|(posted|sent)\W*$|"
    r"(posted|sent) (it|(a|the|my) (message|reply|answer|response))\b|(message|reply|answer) (posted|sent))",
    re.IGNORECASE,
)


def is_same(answer: str, posted: str) -> bool:
    """Whether the post says all that the answer does. A post that opens with a mention still counts."""
    answer, posted = (" ".join(text.casefold().split()) for text in (answer, posted))
    return bool(answer) and (answer == posted or (posted.startswith("@") and posted.endswith(" " + answer)))


def is_answered_by(answer: str, posts: Sequence[str]) -> bool:
    """For posts that an agent signed itself, as buzz-acp's prompts tell it to.

    Such an agent's last words are a report on its post, in any wording. But an answer that is held back is
    lost, which is worse than one that is doubled, so last words that say much more than the post go out.
    """
    if any(is_same(answer, post) for post in posts):
        return True
    if posts and len(answer) <= _LONGEST_REPORT and _REPORT.search(answer):
        return True
    answers = (post for post in posts if len(post) > _SHORT or not _PROGRESS.search(post))
    return any(len(answer) <= max(_SHORT, 2 * len(post)) for post in answers)


def may_answer(post: Event, batch: Sequence[Message], asked_at: float) -> bool:
    """Whether the post came after the question, and is where the askers will look."""
    thread, questions = thread_of(post), [message.event for message in batch]
    if post.created_at <= asked_at:
        # Dates are whole seconds, so it may be the last turn's. A reply to the newest message cannot be.
        return post.created_at == int(asked_at) and thread is not None and thread.parent == questions[-1].id
    if thread is None:
        return any(thread_of(question) is None for question in questions)
    return any(under(question).root == thread.root for question in questions)


async def self_signed_posts(agent: Agent, channel: ChannelId, *, since: float) -> list[Event]:
    """What a worker that has the key wrote in a channel. Nothing, if the relay does not say in time."""
    me = agent.identity.pubkey
    query = {"kinds": list(kinds.CHAT), "authors": [me], "#h": [channel], "since": int(since), "limit": 100}
    with contextlib.suppress(RelayError, TimeoutError):
        async with asyncio.timeout(_LOOK_SECONDS):
            events = await agent.relay.query([query], Lane.REPLY)
            return [event for event in events if event.pubkey == me and not event.value(POST_TAG)]
    return []
