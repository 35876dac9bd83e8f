"""`buzz-gateway why`."""

import time
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from gateway.cli.options import AsJson, Scope, with_settings
from gateway.cli.output import WRONG_USAGE, fail, print_json, print_text
from gateway.cli.stored import OfAgent, Store, agent_ids, id_prefix, opened, print_columns
from gateway.config.sources import Sources
from gateway.model.reasons import Rerun, Wait, explain
from gateway.model.states import State
from gateway.model.text import moment

if TYPE_CHECKING:
    from gateway.store.stories import Record

Account = dict[str, Any]

_NOT_RUNNING = "No process serves this agent. Start `buzz-gateway run`."
_NEVER_SEEN = (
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


@with_settings(Scope.SERVICE)
def why(
    sources: Sources,
    event_id: Annotated[
        str, typer.Argument(help="A message's or a reply's id, a unique prefix, note1… or nevent1….")
    ],
    agent: OfAgent = None,
    as_json: AsJson = False,
) -> None:
    """Tell what became of a message."""
    from gateway.store import stories

    prefix = id_prefix(event_id)
    with opened(sources) as store:
        agents = agent_ids(store, agent)
        found = stories.ids_starting(store.reader, prefix, agents)
        if not found:
            _never_seen(prefix, as_json)
        if len(found) > 1:
            fail("\n  ".join([f"Several ids start with {prefix}. Give more of it:", *found]), WRONG_USAGE)
        first, *others = _accounts(store, found[0], agents)
    if as_json:
        print_json(first | {"others": others})
        return
    _print(first)
    for account in others:
        print_text()
        _print(account)


def _never_seen(prefix: str, as_json: bool) -> NoReturn:
    if as_json:
        print_json({"event_id": prefix, "state": "unknown", "reason": "never_seen", "causes": _NEVER_SEEN})
    fail("\n  - ".join([f"The store has no record of {prefix}. That can mean:", *_NEVER_SEEN]))


def _accounts(store: Store, event_id: str, agents: list[int]) -> list[Account]:
    """One for each agent that received it, those that admitted it first. For a reply, one for each message."""
    from gateway.store import overview, stories

    messages = stories.received(store.reader, event_id, agents)
    messages.sort(key=lambda message: (message.state == State.REFUSED, message.name))
    if not messages:
        post = stories.sent(store.reader, event_id) or fail("Its record has just been pruned.")
        if not (messages := stories.prompted(store.reader, post)):
            return [_post_account(post)]
    served = overview.served(store.reader, store.data_dir)
    return [_message_account(store, message, message.agent in served) for message in messages]


def _message_account(store: Store, message: "Record", is_served: bool) -> Account:
    from gateway.store import stories

    posts = stories.posts_of(store.reader, message.turn)
    replies = [post for post in posts if post.purpose == "reply"]
    # Parts go out in order, so the last says how far the whole has got.
    delivery = replies[-1].state if replies else None
    meaning, advice = _words(message, delivery, is_served)
    story = [{"at": at, "step": name, "detail": detail} for at, name, detail in stories.steps(message.story)]
    return {
        "event_id": message.event_id,
        "agent": message.name,
        "pubkey": message.pubkey,
        "state": message.state,
        "reason": message.reason,
        "explanation": meaning,
        "next": advice,
        "author": message.author,
        "trust": message.trust,
        "channel": message.channel,
        "created_at": message.created_at,
        "attempts": message.attempts,
        "error": message.error or (replies[-1].error if replies else None),
        "turn": message.turn,
        "dead_letter": message.letter,
        "reply_ids": [reply.event_id for reply in replies],
        "delivery": delivery,
        "story": sorted(story + [_post_step(post) for post in posts], key=lambda step: round(step["at"], 3)),
    }


def _words(message: "Record", delivery: str | None, is_served: bool) -> tuple[str, str | None]:
    meaning, advice = explain(message.state, message.reason, message.letter)
    if message.state == State.QUEUED:
        if message.rerun:
            meaning += f" {Rerun(message.rerun).meaning}"
        if message.state_at > time.time():
            meaning += f" It may run from {moment(message.state_at, seconds=True)}."
        if message.wait:
            until = f", until {moment(message.wait_until, seconds=True)}" if message.wait_until else ""
            meaning += f" The agent is {Wait(message.wait).meaning}{until}."
    if delivery and message.state == State.DONE:
        meaning += f" The reply {_DELIVERIES[delivery]}."
    if message.state in (State.HELD, State.QUEUED, State.RUNNING) or delivery == "pending":
        if message.stopped:
            advice = f"The agent is stopped ({message.stopped}). Reload or restart the service."
        elif not is_served:
            advice = _NOT_RUNNING
        if message.state == State.RUNNING and not is_served:
            meaning = "Its turn was cut short, and runs again when the agent starts."
    return meaning, advice


def _post_account(post: "Record") -> Account:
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


def _post_step(post: "Record") -> dict[str, Any]:
    at = post.added_at if post.state == "pending" else post.state_at
    detail = f"{post.event_id}: {post.error}" if post.error else post.event_id
    return {"at": at, "step": f"{post.purpose} {post.state}", "detail": detail}


def _print(account: Account) -> None:
    fate = f"{account['state']}: {account['reason']}" if account["reason"] else account["state"]
    facts = {
        "Event": account["event_id"],
        "Agent": account["agent"],
        "Author": account.get("author"),
        "Channel": account.get("channel"),
        "State": fate,
        "Meaning": account["explanation"],
        "Attempts": account["attempts"] and f"{account['attempts']} failed",
        "Error": account["error"],
        "Next": account["next"],
    }
    print_columns([fact for fact in facts.items() if fact[1]])
    print_text()
    print_columns(
        [(moment(step["at"], seconds=True), step["step"], step["detail"]) for step in account["story"]]
    )
