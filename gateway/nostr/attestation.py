"""NIP-OA: an owner's signed statement that a key is one of their agents."""

import hashlib
import re

from gateway.nostr.event import Event, Tag
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import Keys, is_signed_by

_CLAUSE = re.compile(r"(kind=|created_at<|created_at>)(0|[1-9][0-9]{0,9})")


def attest(owner: Keys, agent: Pubkey, conditions: str = "") -> list[str]:
    """Make the `auth` tag by which `owner` vouches for `agent`."""
    return ["auth", owner.pubkey, conditions, owner.sign(_digest(agent, conditions))]


def tag_owner(tag: Tag, agent: Pubkey) -> Pubkey | None:
    """The owner who signed this tag for `agent`. Its conditions are parsed, but not applied."""
    if len(tag) != 4 or tag[0] != "auth":
        return None
    _, owner, conditions, signature = tag
    if owner == agent or _clauses(conditions) is None:
        return None
    return Pubkey(owner) if is_signed_by(owner, _digest(agent, conditions), signature) else None


def attested_owner(event: Event) -> Pubkey | None:
    """The owner whom an authentic event proves for its author, if any."""
    tags = [tag for tag in event.tags if tag and tag[0] == "auth"]
    if len(tags) != 1 or (owner := tag_owner(tags[0], event.pubkey)) is None:
        return None
    return owner if all(_holds(*clause, event) for clause in _clauses(tags[0][2]) or ()) else None


def _clauses(conditions: str) -> list[tuple[str, int]] | None:
    clauses = []
    for text in conditions.split("&") if conditions else ():
        match = _CLAUSE.fullmatch(text)
        if not match or int(match[2]) > (65535 if match[1] == "kind=" else 4294967295):
            return None
        clauses.append((match[1], int(match[2])))
    return clauses


def _holds(test: str, bound: int, event: Event) -> bool:
    if test == "kind=":
        return event.kind == bound
    return event.created_at < bound if test == "created_at<" else event.created_at > bound


def _digest(agent: Pubkey, conditions: str) -> bytes:
    return hashlib.sha256(f"nostr:agent-auth:{agent}:{conditions}".encode()).digest()
