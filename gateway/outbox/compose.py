"""Turning text into signed events for the outbox."""

import secrets
import time
from collections.abc import Mapping, Sequence

from gateway.model.handover import signer_for
from gateway.model.message import Destination, Message, Post, Purpose
from gateway.model.screen import SCREEN
from gateway.model.states import Trust
from gateway.nostr import kinds
from gateway.nostr.event import Event, Tag
from gateway.nostr.identity import Identity
from gateway.nostr.ids import EventId, Pubkey
from gateway.nostr.markers import ANSWERS_TAG, NOTICE_TAG, POST_TAG
from gateway.nostr.threads import Thread
from gateway.outbox.mentions import named_in
from gateway.outbox.split import split_text
from gateway.store import outbox
from gateway.store.transaction import Tx

_MAX_MENTIONS = 50


def compose(
    identity: Identity,
    purpose: Purpose,
    text: str,
    to: Destination,
    *,
    tagging: Sequence[Pubkey] = (),
    names: Mapping[Pubkey, str] | None = None,
    attachments: Sequence[Tag] = (),
    answers: Sequence[EventId] | None = None,
    extra_tags: Sequence[Tag] = (),
) -> Post:
    """`tagging` goes on the first part, and an attachment's `imeta` tag on each part that links to it.

    With `names`, a part also tags whom it is first to name.
    """
    post, now = secrets.token_hex(8), time.time()
    tagged = {identity.pubkey}
    parts: list[Event] = []
    text = SCREEN.mask(text)  # Before it is split, which could cut a secret in two.
    # The relay's database cannot hold a NUL, and it reports that as a passing error, for ever.
    for index, part in enumerate(split_text(text.replace("\0", "\ufffd"))):
        wanted = [*(() if index else tagging), *(() if names is None else named_in(part, names))]
        mentions = [key for key in dict.fromkeys(wanted) if key not in tagged][:_MAX_MENTIONS]
        tagged.update(mentions)
        tags = to.tags()
        tags += [["p", key] for key in mentions]
        tags += [imeta for imeta in attachments if imeta[1].removeprefix("url ") in part]
        tags += [*extra_tags, [POST_TAG, post], *identity.attestation]
        if answers is not None:
            tags.append([*ANSWERS_TAG, *answers])
        if purpose is Purpose.NOTICE:
            tags.append(NOTICE_TAG)
        # Clients order by whole seconds, so each part is dated one later.
        parts.append(identity.sign(to.kind, part, tags, at=now + index))
    return Post(post, purpose, tuple(parts), to.fallbacks)


def people_who_asked(batch: Sequence[Message]) -> list[Pubkey]:
    return [message.asker for message in batch if message.from_person]


def add_notice(
    tx: Tx, identity: Identity, text: str, to: Destination, *, tagging: Sequence[Pubkey] = ()
) -> None:
    outbox.add(tx, compose(identity, Purpose.NOTICE, text, to, tagging=tagging))


def notice_to(identity: Identity, batch: Sequence[Message], text: str) -> Post:
    """What the gateway says for itself. It tags no agent, and no gateway starts a turn for it."""
    signer = signer_for(identity, Trust.least(message.trust for message in batch))
    return compose(signer, Purpose.NOTICE, text, Destination.of(batch), tagging=people_who_asked(batch))


def signed_again(identity: Identity, event: Event, thread: Thread | None, *, at: float) -> Event:
    """The same message with another date, in another place if need be."""
    tags = [tag for tag in event.tags if not (tag[0] == "e" and tag[3:4] in (["root"], ["reply"]))]
    tags[1:1] = thread.tags() if thread else []
    # A forum lists only posts, so a comment without a parent would never be seen.
    kind = kinds.FORUM_POST if event.kind == kinds.FORUM_COMMENT and thread is None else event.kind
    return identity.sign(kind, event.content, tags, at=at)
