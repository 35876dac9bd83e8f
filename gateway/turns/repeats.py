"""Telling whether an agent has already posted its answer itself."""

import asyncio
import contextlib
import re
from collections.abc import Sequence

from gateway.model.message import Destination, Message
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.markers import POST_TAG
from gateway.nostr.threads import thread_of, under
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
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


def is_in_sight(post: Destination, place: Destination) -> bool:
    """Whether a tool's post is where the askers will look: in the thread of any of them, or at top level."""
    roots = {None, *(thread.root for thread in (place.thread, *place.fallbacks) if thread)}
    return post.channel == place.channel and (post.thread and post.thread.root) in roots


async def self_signed_answers(relay: Relay, batch: Sequence[Message], asked_at: float) -> list[str]:
    """What a worker that has the key wrote in reply. Nothing, if the relay does not say in time."""
    me, here = relay.identity.pubkey, [batch[0].channel]
    query = {"kinds": list(kinds.CHAT), "authors": [me], "#h": here, "since": int(asked_at), "limit": 100}
    with contextlib.suppress(RelayError, TimeoutError):
        async with asyncio.timeout(_LOOK_SECONDS):
            own = (
                event for event in await relay.query([query], Lane.REPLY, strong=True) if event.pubkey == me
            )
            return [
                each.content for each in own if not each.value(POST_TAG) and may_answer(each, batch, asked_at)
            ]
    return []
