"""Telling a refused person whom to ask."""

from collections.abc import Iterable

from gateway.config.live import LiveSettings
from gateway.model.message import Destination
from gateway.model.reasons import Refusal
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.nostr.keys import npub
from gateway.nostr.markers import POST_TAG
from gateway.outbox import marks, notices
from gateway.outbox.compose import add_notice
from gateway.relay.community import Community
from gateway.store.transaction import Tx

# The others are about the message, or say only that a lookup failed. Somebody on the deny list is not told.
_OF_THE_AUTHOR = (Refusal.NOT_SIBLING, Refusal.NOT_ALLOWED, Refusal.NO_PROFILE)
_MOST_NAMED = 4


def whom_to_ask(settings: LiveSettings) -> list[Pubkey]:
    now = settings.now
    return [*filter(None, [now.owner]), *sorted(now.admins)][:_MOST_NAMED] if now.tell_refused else []


def tell_refused(
    tx: Tx,
    refused: Iterable[tuple[Event, str | None]],
    settings: LiveSettings,
    community: Community,
    identity: Identity,
) -> None:
    """`refused` has each event with its reason. Only the author is tagged, so a stranger can alert nobody."""
    if not settings.now.tell_refused:
        return
    people = whom_to_ask(settings)
    for event, reason in refused:
        channel, author = community.channel(event.channel or ChannelId("")), event.pubkey
        is_request = event.kind in kinds.CHAT and (channel.is_dm or event.has_tag("p", identity.pubkey))
        is_agent = channel.is_bot(author) or event.value("auth") or event.value(POST_TAG)
        is_recent = event.created_at >= tx.now - settings.now.max_age
        if reason not in _OF_THE_AUTHOR or is_agent or author == settings.now.owner:
            continue
        if is_request and is_recent and author in channel.roles and marks.may_tell_refused(tx, author):
            text = notices.refused([(community.profiles.get(key).name, npub(key)) for key in people])
            to = Destination.under(channel.id, [event])
            add_notice(tx, identity, text, to, tagging=[author])
