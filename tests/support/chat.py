"""The usual scene of an end-to-end test: one channel on the double, and people who write in it."""

import json

from gateway.nostr import kinds
from gateway.nostr.markers import is_notice
from gateway.nostr.threads import thread_of, under
from tests.support.people import AGENT, OWNER, SIBLING, STRANGER, message


class Chat:
    def __init__(self, relay, gateways):
        self.relay = relay
        self.gateways = gateways
        self.channel = relay.create_channel(STRANGER, owner=OWNER, bots=[AGENT, SIBLING])

    async def start(self, *arguments, **options):
        """See `Gateways.start`."""
        return await self.gateways.start(self.relay.url, *arguments, **options)

    def say(self, text="hello", author=OWNER, *, reply_to=None, channel=None, live=True, tags=(), **options):
        """A message that mentions AGENT, unless `to` says otherwise."""
        tags = [*(under(reply_to).tags() if reply_to else ()), *tags]
        event = message(author, text, channel=channel or self.channel, tags=tags, **options)
        return self.relay.inject(event, live=live)

    def answers(self, to=None, author=AGENT):
        return [event for event in self.relay.published if _is_post(event, author, to, notice=False)]

    def notices(self, to=None, author=AGENT):
        return [event for event in self.relay.published if _is_post(event, author, to, notice=True)]

    async def answer(self, to, author=AGENT, timeout=10):
        """Waits for the first answer that is threaded under `to`."""
        found = await self.relay.wait_for(
            lambda event: _is_post(event, author, to, notice=False), timeout=timeout
        )
        return found[0]

    async def notice(self, to=None, author=AGENT, count=1, timeout=10):
        """Waits for the `count`th notice, under `to` if that is given."""
        found = await self.relay.wait_for(
            lambda event: _is_post(event, author, to, notice=True), count, timeout
        )
        return found[count - 1]

    async def settle(self):
        """A round trip for the owner. Once it is over, what was said before has been dealt with."""
        await self.notice(self.say("!help"))


def setting(text, **when):
    """A message that has the scripted agent set a schedule.

    The brackets are escaped, so that it obeys the text only when that fires.
    """
    arguments = json.dumps({"text": text, **when}).replace("[", "\\u005b").replace("]", "\\u005d")
    return f"[[tool schedule {arguments}]]"


def _is_post(event, author, to, *, notice):
    if event.pubkey != author.pubkey or event.kind not in kinds.CHAT or is_notice(event) != notice:
        return False
    return to is None or ((thread := thread_of(event)) is not None and thread.parent == to.id)
