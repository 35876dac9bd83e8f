"""Messages that the gateway makes for somebody, such as from a review. It signs them, and never publishes them."""

from gateway.model.message import ON_BEHALF_TAG, UNPUBLISHED, Destination, Entry
from gateway.model.states import State, Trust
from gateway.nostr.identity import Identity
from gateway.nostr.ids import Pubkey


def unpublished_entry(
    identity: Identity,
    text: str,
    *,
    what: str,
    key: str,
    at: float,
    author: Pubkey,
    trust: Trust,
    to: Destination,
    conversation: str,
    from_agent: bool = False,
    sibling_of: Pubkey | None = None,
) -> Entry:
    """`what` is the word for its kind in the prompt, and `key` tells it from others of that kind.

    The same arguments give the same id, so the inbox takes it once.
    """
    tags = [*to.tags(), [ON_BEHALF_TAG, author, what, key]]
    return Entry(
        identity.sign(to.kind, text, tags, at=at),
        to.channel,
        conversation,
        to.thread.root if to.thread else "",
        State.QUEUED,
        trust=trust,
        from_agent=from_agent,
        prompt_tag=UNPUBLISHED + what,
        speaks_for=author,
        sibling_of=sibling_of,
    )
