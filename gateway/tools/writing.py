"""The tools that write in chat."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar

from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.model.channel import Channel, ChannelType
from gateway.model.message import Destination
from gateway.nostr import kinds
from gateway.nostr.event import Event, Tag
from gateway.nostr.ids import Pubkey
from gateway.nostr.keys import parse_pubkey
from gateway.nostr.markers import is_notice
from gateway.outbox.split import MAX_PART_BYTES
from gateway.store import outbox
from gateway.tools.call import Call
from gateway.tools.errors import ToolError
from gateway.tools.pages import NAMES_SECONDS, newest_edits
from gateway.tools.sending import check_may_open_dm, choose_place, forget, send_event, send_text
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


class SendDirectMessage(Tool):
    """Send a private Buzz message to one person or agent. The DM is opened if there is none yet."""

    read_only: ClassVar[bool] = False
    to: Annotated[
        str,
        Meta(
            max_length=300,
            description="A public key (hex or npub), the name of a member of this channel, or `owner`.",
        ),
    ]
    text: Annotated[str, Meta(max_length=250_000, description="Markdown.")]

    async def run(self, call: Call) -> Json:
        check_may_open_dm(call)
        if not self.text.strip():
            raise ToolError("`text` is empty. Write the message in it.")
        recipient = await _recipient(call, self.to)
        if recipient == call.relay.identity.pubkey:
            raise ToolError("That is you. Name somebody else in `to`.")
        check_may_open_dm(call)
        dm = Channel(await call.relay.open_dm(recipient), ChannelType.DM, roles={recipient: "member"})
        return await send_text(call, self.text, Destination(dm.id), dm=dm) | {"to": recipient}


async def _recipient(call: Call, text: str) -> Pubkey:
    word = text.strip().removeprefix("@").removeprefix("nostr:")
    with contextlib.suppress(ValueError):
        return parse_pubkey(word)
    # Anybody can take the name "owner", so the word is never looked up.
    if word.casefold() == "owner":
        found = [call.settings.owner] if call.settings.owner else []
    else:
        members, profiles = call.channel("").roles if call.scope.destination else {}, call.community.profiles
        await profiles.load(members, timeout=NAMES_SECONDS)
        found = [
            key for key in members if word and (profiles.get(key).name or "").casefold() == word.casefold()
        ]
    if len(found) != 1:
        raise ToolError(
            "No single member of this channel has that name. Give a key from list_members in `to`."
        )
    return found[0]


class React(Tool):
    """Add an emoji reaction to a Buzz message."""

    read_only: ClassVar[bool] = False
    message_id: MessageId
    emoji: Annotated[str, Meta(min_length=1, max_length=64, description="The emoji itself, such as 👍.")]

    async def run(self, call: Call) -> Json:
        target, channel = await call.message(self.message_id)
        return await send_event(call, _about(call, target, channel, kinds.REACTION, self.emoji))


class EditMessage(Tool):
    """Replace the text of one of your own Buzz messages. Its files stay attached. An edit notifies nobody."""

    read_only: ClassVar[bool] = False
    message_id: MessageId
    text: Annotated[str, Meta(description="The whole new text, as Markdown.")]

    async def run(self, call: Call) -> Json:
        if not self.text.strip() or len(self.text.encode()) > MAX_PART_BYTES:
            raise ToolError(
                f"`text` must have 1 to {MAX_PART_BYTES} bytes. To remove it, use delete_message."
            )
        target, channel, post_id = await _own_message(call, self.message_id)
        previous = (await newest_edits(call, [target], strong=True)).get(target.id)
        # Readers take the newest edit, by whole seconds.
        at = max(time.time(), previous.created_at + 1 if previous else 0)
        # An edit states all of a message's files anew, so one without them would take them away.
        files = (previous or target).attachments
        result = await send_event(call, _about(call, target, channel, kinds.EDIT, self.text, at, files))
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
    call: Call,
    target: Event,
    channel: Channel,
    kind: int,
    text: str,
    at: float | None = None,
    more_tags: Sequence[Tag] = (),
) -> Event:
    identity = call.signer
    tags = [["h", call.channel(channel.id).id], ["e", target.id], *more_tags, *identity.attestation]
    return identity.sign(kind, text, tags, at=at)
