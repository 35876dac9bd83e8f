"""Tags that say where a message came from, a gateway or one of the relay's workflows, and what it asks for."""

import re
from typing import NamedTuple

from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import Pubkey, is_hex_id

NOTICE_TAG = ("buzz:gateway", "notice")
# Followed by the ids of the messages that the post answers.
ANSWERS_TAG = ("buzz:gateway", "answers")
# Followed by the trust of the turn that wrote the post, if that was less than full.
FOR_TAG = ("buzz:gateway", "for")
# Unique to each post. Equal text and tags in one second would be one event, and the second answer would vanish.
POST_TAG = "buzz:post"

is_model_id = re.compile(r"[\w.:/\[\]-]{1,64}", re.ASCII).fullmatch
_is_effort = re.compile(r"[a-z0-9-]{1,32}").fullmatch


class Choice(NamedTuple):
    model: str | None = None
    effort: str | None = None


def choice_in(event: Event, agent: Pubkey) -> Choice:
    """What the author picked for the turn that this message starts on this agent."""
    picked = {tag[0]: tag[2] for tag in reversed(event.tags) if len(tag) > 2 and tag[1] == agent}
    model, effort = picked.get("model", ""), picked.get("effort", "")
    return Choice(model if is_model_id(model) else None, effort if _is_effort(effort) else None)


def answered_by(event: Event) -> list[str]:
    return [event_id for tag in event.tags if tuple(tag[:2]) == ANSWERS_TAG for event_id in tag[2:]]


def written_for(event: Event) -> list[str]:
    return ["".join(tag[2:3]) for tag in event.tags if tuple(tag[:2]) == FOR_TAG]


def is_notice(event: Event) -> bool:
    return event.has_tag(*NOTICE_TAG)


def is_from_workflow(event: Event) -> bool:
    """The mark only ever lowers trust, so it is not verified."""
    return event.has_tag("buzz:workflow", "true")


def is_unowned_workflow(event: Event) -> bool:
    """Older relays name the owner only as the first `p`, which cannot be told from a mention."""
    return is_from_workflow(event) and not event.values("buzz:workflow-owner")


def workflow_owner(event: Event, *, relay_key: Pubkey | None, agent: Pubkey) -> Pubkey | None:
    """Whose workflow had the relay send this, if its own template mentions the agent.

    A mention that only appears in the rendered text does not count: that text can come from anyone.
    """
    if event.pubkey != relay_key or event.kind != kinds.MESSAGE or event.values("buzz:workflow") != ["true"]:
        return None
    owners = event.values("buzz:workflow-owner")
    if len(owners) == 1 and is_hex_id(owners[0]) and event.has_tag("buzz:workflow-mention", agent):
        return Pubkey(owners[0])
    return None
