"""Judging a waiting message again as its turn starts. The settings of that moment decide."""

from dataclasses import dataclass

from gateway.gate.gate import Gate
from gateway.gate.siblings import SiblingLookups
from gateway.gate.verdicts import SIBLING_SECONDS
from gateway.model.channel import Channel
from gateway.model.message import Message
from gateway.model.reasons import Held, Refusal
from gateway.model.schedule import Firing
from gateway.model.states import Trust


@dataclass(frozen=True, slots=True)
class Recheck:
    gate: Gate
    lookups: SiblingLookups

    def verdict(self, message: Message, channel: Channel, *, now: float) -> Trust | Held | Refusal:
        if self.gate.policy(channel.id).rules.interest(channel.id) is None:
            return Refusal.NO_RULE
        sibling = self._is_sibling(message, channel, now)
        verdict = self.gate.verdict(message.author, message.event, message.edit, channel, sibling)
        if verdict is Held.AUTHOR_UNPROVEN and self.lookups.is_throttled(message.author):
            return Refusal.AUTHOR_UNPROVEN
        # What a workflow or an earlier turn wrote stays as doubtful as it was, whoever its author has become.
        if isinstance(verdict, Trust) and (
            message.trust is Trust.WORKFLOW or message.event.pubkey == self.gate.me
        ):
            return Trust.least([verdict, message.trust])
        return verdict

    def _is_sibling(self, message: Message, channel: Channel, now: float) -> bool | None:
        author, owner = message.author, self.gate.policy(channel.id).audience.owner
        if author == owner or owner is None:
            return None
        if message.edit and self.lookups.is_sibling(author, message.edit):
            return True
        if (known := self.lookups.is_sibling(author, message.event)) is not None:
            return known
        proven_at = firing.set_at if (firing := Firing.of(message)) else message.event.created_at
        if message.sibling_of == owner and now - proven_at < SIBLING_SECONDS:
            return True
        # An older verdict stands once a lookup has failed. 0.1.0 did not store which owner a verdict was about.
        was_sibling = message.sibling_of == owner or (
            not message.sibling_of and message.trust is Trust.SIBLING
        )
        return True if was_sibling and self.lookups.is_throttled(author) else None
