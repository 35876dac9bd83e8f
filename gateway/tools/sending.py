"""Where a tool's message goes, and getting it there once."""

import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from gateway.acp.jsonrpc import Json
from gateway.model.channel import Channel
from gateway.model.message import Destination, Post, Purpose
from gateway.model.scope import Sent
from gateway.nostr.event import Event, Tag
from gateway.nostr.ids import Pubkey
from gateway.outbox.compose import compose
from gateway.outbox.mentions import named_in, words_after_at
from gateway.store import outbox
from gateway.store.schema import Delivery
from gateway.tools.call import LIMITED, Call
from gateway.tools.errors import ToolError

DELIVERY_SECONDS = 10.0
_REPEAT_SECONDS = 60
_MAX_UNRESOLVED = 50


async def choose_place(call: Call, channel: str, reply_to: str, *, top_level: bool) -> Destination:
    if reply_to:
        if top_level:
            raise ToolError("Give `reply_to` or `top_level`, not both.")
        parent, found = await call.message(reply_to)
        if channel and call.channel(channel).id != found.id:
            raise ToolError("`reply_to` is in another channel than `channel`. Give only one of them.")
        return Destination.under(found.id, [parent])
    chosen, current = call.channel(channel), call.scope.destination
    if current and current.channel == chosen.id and not top_level:
        return current
    return Destination.top_of(chosen)


async def send_text(
    call: Call, text: str, to: Destination, attachments: Sequence[Tag] = (), *, dm: Channel | None = None
) -> Json:
    """`dm` is a DM that the call has opened, which may not be among the agent's channels yet."""
    names = await call.community.names_for(dm or call.channel(to.channel), text)
    while earlier := _sent_before(call, text, to):
        state, ids, error = await call.store.run(outbox.delivery, earlier.post_id)
        if state is not Delivery.REFUSED:
            note = "You had already sent this text here, so it was not sent again."
            return {**_report(state, error), "message_ids": ids, "repeat": note}
        forget(call, earlier.post_id)
    # Nothing waits from here until the post is queued, so rights and repeats cannot change in between.
    if dm:
        check_may_open_dm(call)
    else:
        call.channel(to.channel)
    tagging = list(dm.roles) if dm else []
    post = compose(call.signer, Purpose.TOOL, text, to, tagging=tagging, names=names, attachments=attachments)
    call.scope.sent.append(Sent(post.id, text, to))
    state, ids, error = await call.sender.send(post, call.scope.turn, timeout=DELIVERY_SECONDS)
    if state is Delivery.REFUSED:
        forget(call, post.id)
    result = {**_report(state, error), "message_ids": ids, "channel": to.channel}
    if unresolved := unresolved_names(text, names):
        result["unresolved_mentions"] = unresolved
        result["hint"] = "No single member has these names, so nobody was notified by them. See list_members."
    return result


def check_may_open_dm(call: Call) -> None:
    if not call.trusted:
        raise ToolError(f"{LIMITED}, so you cannot send direct messages. Answer here instead.")


async def send_event(call: Call, event: Event) -> Json:
    """The caller has checked its rights, and has not waited since."""
    post = Post(secrets.token_hex(8), Purpose.TOOL, (event,))
    state, _, error = await call.sender.send(post, call.scope.turn, timeout=DELIVERY_SECONDS)
    return _report(state, error)


def forget(call: Call, post_id: str | None) -> None:
    call.scope.sent[:] = [sent for sent in call.scope.sent if sent.post_id != post_id]


def unresolved_names(text: str, names: Mapping[Pubkey, str]) -> list[str]:
    """Each word after `@` stands in as a member, so the rules for real names decide whether it was meant as one."""
    bearers = Counter(name.lower() for name in names.values())
    members = {key: name for key, name in names.items() if bearers[name.lower()] == 1}
    words = {word.lower(): word for word in words_after_at(text) if bearers[word.lower()] != 1}
    stand_ins = {Pubkey(f"@{word}"): word for word in list(words.values())[:_MAX_UNRESOLVED]}
    return [key for key in named_in(text, members | stand_ins) if key in stand_ins]


def _sent_before(call: Call, text: str, to: Destination) -> Sent | None:
    sent = call.scope.sent
    if call.scope.turn is None:
        # With no turn to end it, the record would grow, and forbid a daily "Good morning", for ever.
        sent[:] = [each for each in sent if time.monotonic() - each.at < _REPEAT_SECONDS]
    for each in sent:
        place = each.destination
        if (place.channel, place.thread, each.text.strip()) == (to.channel, to.thread, text.strip()):
            return each
    return None


def _report(state: Delivery, error: str | None) -> Json:
    if state is Delivery.REFUSED:
        raise ToolError(f"The relay refused this, and would refuse it again: {error}")
    if state is Delivery.PENDING:
        note = "The relay is slow or away. This is saved and will be delivered. Do not send it again."
        return {"status": "pending", "note": note}
    return {"status": "sent"}
