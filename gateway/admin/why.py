"""What became of one message, post or turn."""

import re
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from gateway.admin import naming
from gateway.admin.choosing import agent_ids
from gateway.admin.errors import BadRequest, NotFound
from gateway.model.reasons import Origin, Rerun, Wait, explain
from gateway.model.states import AWAITING_APPROVAL, UNFINISHED, State
from gateway.model.text import moment
from gateway.store import history, overview, turns
from gateway.store.engine import REVISIONS, revision_of
from gateway.store.history import Record

Account = dict[str, Any]

_APPROVER = re.compile(r"(?<=, by )[0-9a-f]{64}")
_NOT_RUNNING = "No process serves this agent. Start `buzz-gateway run`."
NEVER_SEEN = (
    "It did not mention the agent, or was in a channel that the agent is not in or does not follow.",
    "It was sent before the agent's first start, or the service has not caught up: see `buzz-gateway status`.",
    "The relay never accepted it, or its signature is not valid.",
    "Its record is older than the store keeps.",
    "The service uses another store: check BUZZ_GATEWAY_DATA_DIR and BUZZ_GATEWAY_DATABASE_URL.",
)
_DELIVERIES = {
    "pending": "has not reached the relay yet, and is being resent",
    "sent": "is on the relay",
    "refused": "was refused by the relay",
}


def accounts(connection: Connection, prefix: str, *, agent: str | None) -> list[Account]:
    """One for each agent that received it, those that admitted it first. For a reply, one for each message."""
    agents = agent_ids(connection, agent)
    found = history.ids_starting(connection, prefix, agents)
    if not (found := found or _last_firings(connection, prefix, agents)):
        return []
    if len(found) > 1:
        raise BadRequest("\n  ".join([f"Several ids start with {prefix}. Give more of it:", *found]))
    messages = history.received(connection, found[0], agents)
    messages.sort(key=lambda message: (message.state == State.REFUSED, message.name))
    post = None if messages else history.sent(connection, found[0])
    if post and not (messages := _prompted(connection, post)):
        return [_post_account(post)]
    return [_message_account(connection, message) for message in messages]


def turn_account(connection: Connection, prefix: str) -> Account | None:
    """The turn whose id starts so, with the accounts of its messages as far as they are still kept."""
    if not (found := turns.starting_with(connection, prefix) if overview.has_record(connection) else []):
        return None
    if len(found) > 1:
        ids = (turn.id for turn in found)
        raise BadRequest("\n  ".join([f"Several turns' ids start with {prefix}. Give more of it:", *ids]))
    turn = turn_fields(found[0])
    messages = (each for id in turn["event_ids"] for each in accounts(connection, id, agent=turn["agent"]))
    return turn | {"messages": list(messages)}


def turn_fields(turn: Record) -> dict[str, Any]:
    fields = turn._asdict() | {"askers": turn.askers.split(), "event_ids": turn.event_ids.split()}
    approvers = fields.pop("approved_by")
    return fields | {"approved_by": approvers.split()} if approvers else fields


def summaries(connection: Connection, messages: Sequence[Record]) -> list[Account]:
    """The part of each message's account that fits in a list."""
    names = naming.names_of(connection, (key for each in messages for key in (each.author, each.channel)))
    return [
        {
            "event_id": message.event_id,
            "agent": message.name,
            "pubkey": message.pubkey,
            "state": message.state,
            "at": message.state_at,
            "reason": message.reason,
            **dict(zip(("explanation", "next"), _explain(message), strict=True)),
            "author": message.author,
            "author_name": names.get(message.author),
            "trust": message.trust,
            "channel": message.channel,
            "channel_name": names.get(message.channel),
            "created_at": message.created_at,
            "attempts": message.attempts,
        }
        for message in messages
    ]


def _last_firings(connection: Connection, schedule: str, agents: Sequence[int]) -> list[str]:
    # Only for an id that no message has. These bring in libraries that `why` starts faster without.
    from gateway.model.schedule import ID_LENGTH
    from gateway.store import schedules

    if len(schedule) != ID_LENGTH or revision_of(connection) != REVISIONS[-1]:
        return []
    found = [each for _, each in schedules.find(connection, agents, schedule)]
    if found and not found[0].last_event:
        fate = f"It is to run {found[0].when}" if found[0].next else "It was ended before its first time"
        raise NotFound(f"{schedule} is a schedule that has never fired. {fate}.")
    return [each.last_event for each in found if each.last_event]


def _prompted(connection: Connection, post: Record) -> list[Record]:
    """The messages of the turn that made this post, newest first."""
    if not (found := turns.with_ids(connection, [post.turn]) if overview.has_record(connection) else []):
        return history.prompted(connection, post)
    ids = reversed(found[0].event_ids.split())
    return [message for id in ids for message in history.received(connection, id, [post.agent])]


def _explain(message: Record) -> tuple[str, str | None]:
    meaning, advice = explain(message.state, message.reason, message.letter)
    steps = {step.name for step in history.steps(message.story)}
    if origin := next((each for each in Origin if each in steps), None):
        # An origin's advice is about admitting the message.
        is_kept_out = message.state in (State.HELD, State.REFUSED)
        return f"{origin.meaning} {meaning}", (is_kept_out and origin.advice) or advice
    return meaning, advice


def _message_account(connection: Connection, message: Record) -> Account:
    posts = history.posts_of(connection, message.turn)
    replies = [post for post in posts if post.purpose == "reply"]
    # Parts go out in order, so the last says how far the whole has got.
    delivery = replies[-1].state if replies else None
    meaning, advice = _words(message, delivery, overview.is_served(connection, message.agent))
    names = naming.names_of(connection, _APPROVER.findall(message.story))

    def with_name(key: re.Match[str]) -> str:
        return f"{key[0]} ({names[key[0]]})" if key[0] in names else key[0]

    story: list[Account] = [
        {"at": at, "step": name, "detail": _APPROVER.sub(with_name, detail)}
        for at, name, detail in history.steps(message.story)
    ]
    turn_ids = re.findall(r"\trunning\t.*turn (\w+)$", message.story, re.MULTILINE)
    attempts = turns.with_ids(connection, turn_ids) if overview.has_record(connection) else []
    return summaries(connection, [message])[0] | {
        "explanation": meaning,
        "next": advice,
        "error": message.error or (replies[-1].error if replies else None),
        "turn": message.turn,
        "turns": [turn_fields(turn) for turn in attempts],
        "dead_letter": message.letter,
        "reply_ids": [reply.event_id for reply in replies],
        "delivery": delivery,
        "story": sorted(story + [_post_step(post) for post in posts], key=lambda step: round(step["at"], 3)),
    }


def _words(message: Record, delivery: str | None, is_served: bool) -> tuple[str, str | None]:
    meaning, advice = _explain(message)
    if message.state == State.QUEUED:
        if message.rerun:
            meaning += f" {Rerun(message.rerun).meaning}"
        if message.state_at > time.time():
            meaning += f" It may run from {moment(message.state_at, seconds=True)}."
        if message.wait:
            until = f", until {moment(message.wait_until, seconds=True)}" if message.wait_until else ""
            meaning += f" The agent is {Wait(message.wait).meaning}{until}."
    if message.state == State.RUNNING and [*history.steps(message.story)][-1][1] == AWAITING_APPROVAL:
        meaning, advice = (
            "Its turn is waiting for an approval.",
            "Have an approver answer the request in its thread.",
        )
    if delivery and message.state == State.DONE:
        meaning += f" The reply {_DELIVERIES[delivery]}."
    if message.state in UNFINISHED or delivery == "pending":
        if message.stopped:
            advice = f"The agent is stopped ({message.stopped}). Reload or restart the service."
        elif not is_served:
            advice = _NOT_RUNNING
        if message.state == State.RUNNING and not is_served:
            meaning = "Its turn was cut short, and runs again when the agent starts."
    return meaning, advice


def _post_account(post: Record) -> Account:
    return {
        "event_id": post.event_id,
        "agent": post.name,
        "pubkey": post.pubkey,
        "state": post.state,
        "reason": post.purpose,
        "explanation": f"It is the agent's own post, and {_DELIVERIES[post.state]}.",
        "next": None,
        "attempts": post.attempts,
        "error": post.error,
        "reply_ids": [],
        "delivery": post.state,
        "story": [_post_step(post)],
    }


def _post_step(post: Record) -> dict[str, Any]:
    at = post.added_at if post.state == "pending" else post.state_at
    detail = f"{post.event_id}: {post.error}" if post.error else post.event_id
    return {"at": at, "step": f"{post.purpose} {post.state}", "detail": detail}
