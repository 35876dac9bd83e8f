"""The tools that write in chat."""

import time
from dataclasses import replace
from typing import Annotated, ClassVar

from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.model.channel import Channel
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.markers import is_notice
from gateway.outbox.split import MAX_PART_BYTES
from gateway.store import outbox
from gateway.tools.call import Call
from gateway.tools.errors import ToolError
from gateway.tools.pages import newest_edits
from gateway.tools.sending import choose_place, forget, send_event, send_text
from gateway.tools.tool import ChannelName, MessageId, Tool


class Posting(Tool, kw_only=True):
    read_only: ClassVar[bool] = False
    channel: ChannelName = ""
    reply_to: Annotated[str, Meta(max_length=1000, description="The id of a message to reply under.")] = ""
    top_level: Annotated[bool, Meta(description="Post in the channel itself, outside any thread.")] = False


class SendMessage(Posting, kw_only=True):
    """Post a Buzz chat message, by default where you are answering. The final answer of a turn that a message
    started is posted for you: use this for progress, or to write somewhere else.
    """

    text: Annotated[
        str, Meta(max_length=250_000, description="Markdown. Write @Name to notify a member of the channel.")
    ]

    async def run(self, call: Call) -> Json:
        if not self.text.strip():
            raise ToolError("`text` is empty. Write the message in it.")
        to = await choose_place(call, self.channel, self.reply_to, top_level=self.top_level)
        return await send_text(call, self.text, to)


class React(Tool):
    """Add an emoji reaction to a Buzz message."""

    read_only: ClassVar[bool] = False
    message_id: MessageId
    emoji: Annotated[str, Meta(min_length=1, max_length=64, description="The emoji itself, such as 👍.")]

    async def run(self, call: Call) -> Json:
        target, channel = await call.message(self.message_id)
        return await send_event(call, _about(call, target, channel, kinds.REACTION, self.emoji))


class EditMessage(Tool):
    """Replace the text of one of your own Buzz messages. An edit notifies nobody."""

    read_only: ClassVar[bool] = False
    message_id: MessageId
    text: Annotated[str, Meta(description="The whole new text, as Markdown.")]

    async def run(self, call: Call) -> Json:
        if not self.text.strip() or len(self.text.encode()) > MAX_PART_BYTES:
            raise ToolError(
                f"`text` must have 1 to {MAX_PART_BYTES} bytes. To remove it, use delete_message."
            )
        target, channel, post_id = await _own_message(call, self.message_id)
        previous = (await newest_edits(call, [target])).get(target.id)
        # Readers take the newest edit, by whole seconds.
        at = max(time.time(), previous.created_at + 1 if previous else 0)
        result = await send_event(call, _about(call, target, channel, kinds.EDIT, self.text, at))
        old, sent = (previous or target).content, call.scope.sent
        sent[:] = [
            replace(each, text=each.text.replace(old, self.text, 1)) if each.post_id == post_id else each
            for each in sent
        ]
        return result


class DeleteMessage(Tool):
    """Delete one of your own Buzz messages."""

    read_only: ClassVar[bool] = False
    message_id: MessageId

    async def run(self, call: Call) -> Json:
        target, channel, post_id = await _own_message(call, self.message_id)
        result = await send_event(call, _about(call, target, channel, kinds.DELETION, ""))
        forget(call, post_id)
        return result


async def _own_message(call: Call, message_id: str) -> tuple[Event, Channel, str | None]:
    """With the post that it is part of, if this turn sent it."""
    target, channel = await call.message(message_id)
    if target.pubkey != call.relay.identity.pubkey:
        raise ToolError("Somebody else wrote that message. You can change only your own.")
    # Or a request for approval could be made to show something other than what will run.
    if is_notice(target):
        raise ToolError("The gateway wrote that notice, so you cannot change it.")
    posts = [sent.post_id for sent in call.scope.sent]
    return target, channel, await call.store.run(outbox.post_with, target.id, posts)


def _about(
    call: Call, target: Event, channel: Channel, kind: int, text: str, at: float | None = None
) -> Event:
    identity = call.relay.identity
    tags = [["h", call.channel(channel.id).id], ["e", target.id], *identity.attestation]
    return identity.sign(kind, text, tags, at=at)
