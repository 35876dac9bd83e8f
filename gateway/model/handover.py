"""Trust across a hand-over: a post says for whom it was written, and counts for no more than that."""

from dataclasses import replace

from gateway.model.states import Trust
from gateway.nostr.event import Event
from gateway.nostr.identity import Identity
from gateway.nostr.markers import FOR_TAG, written_for

_NAMED: dict[tuple[str, ...], Trust] = {(trust.value,): trust for trust in (Trust.LISTED, Trust.WORKFLOW)}


def signer_for(identity: Identity, trust: Trust) -> Identity:
    """Whom a turn's posts are signed as. Below full trust, the mark takes the place of the owner's attestation."""
    return identity if trust.is_full else replace(identity, auth_tag=[*FOR_TAG, trust.value])


def trust_limit(*versions: Event | None) -> Trust:
    """The most that a message and its edit may count for. An unknown or repeated mark means a guest."""
    limit = Trust.OWNER
    for event in versions:
        if event and event.value(FOR_TAG[0]) is not None and (mark := written_for(event)):
            limit = Trust.least([limit, _NAMED.get(tuple(mark), Trust.GUEST)])
    return limit
