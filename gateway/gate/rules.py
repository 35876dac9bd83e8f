"""Which events an agent wants, whoever wrote them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gateway.gate.expression import Expression, ExpressionError
from gateway.nostr import kinds

if TYPE_CHECKING:
    from gateway.nostr.event import Event
    from gateway.nostr.ids import ChannelId

MENTION_KINDS = frozenset({kinds.MESSAGE, kinds.APPROVAL_REQUESTED, kinds.REMINDER, *kinds.FORUM})


@dataclass(frozen=True, kw_only=True)
class Rule:
    """None in `channels` or `kinds` stands for any. Channel ids are in lower case."""

    name: str
    prompt_tag: str
    channels: frozenset[ChannelId] | None = None
    kinds: frozenset[int] | None = None
    require_mention: bool = False
    filter: Expression | None = None

    def covers(self, channel_id: ChannelId) -> bool:
        return self.channels is None or channel_id.lower() in self.channels


MENTIONS = Rule(name="mentions", prompt_tag="@mention", kinds=MENTION_KINDS, require_mention=True)
EVERYTHING = Rule(name="all", prompt_tag="all")


@dataclass(frozen=True)
class Interest:
    """What to ask the relay for in one channel: enough for every rule that covers it."""

    kinds: frozenset[int] | None
    require_mention: bool


@dataclass(frozen=True)
class Rules:
    rules: tuple[Rule, ...] = (MENTIONS,)

    def match(self, event: Event, channel_id: ChannelId, *, mentioned: bool) -> str | None:
        """The prompt tag of the first rule that matches."""
        for rule in self.rules:
            if not rule.covers(channel_id) or (rule.kinds is not None and event.kind not in rule.kinds):
                continue
            if rule.require_mention and not mentioned:
                continue
            try:
                if rule.filter is None or rule.filter.holds(_variables(event, channel_id)):
                    return rule.prompt_tag
            except ExpressionError as error:
                # Later rules are not tried: a wider one could admit an event under the wrong prompt tag.
                _log_failure(rule, event, error)
                return None
        return None

    def interest(self, channel_id: ChannelId) -> Interest | None:
        """None if no rule covers the channel."""
        covering = [rule for rule in self.rules if rule.covers(channel_id)]
        if not covering:
            return None
        any_kind = any(rule.kinds is None for rule in covering)
        return Interest(
            kinds=None if any_kind else frozenset(kind for rule in covering for kind in rule.kinds or ()),
            require_mention=all(rule.require_mention for rule in covering),
        )


def _variables(event: Event, channel_id: ChannelId) -> dict[str, str | int]:
    return {
        "content": event.content,
        "author": event.pubkey,
        "channel_id": channel_id,
        "kind": event.kind,
        "timestamp": event.created_at,
    }


def _log_failure(rule: Rule, event: Event, error: ExpressionError) -> None:
    import structlog  # Slow to import, and commands that only read settings never log.

    structlog.get_logger().warning("rule_filter_failed", rule=rule.name, event_id=event.id, error=str(error))
