"""An agent's settings as they are in force, for the parts that outlive a reload."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from gateway.config.settings import AgentSettings
from gateway.nostr.ids import ChannelId

T = TypeVar("T")


@dataclass(slots=True)
class LiveSettings:
    """A reload replaces `now`. Read it at each use: a value that was copied out of it would go stale."""

    now: AgentSettings
    _derived: tuple[AgentSettings | None, dict[Hashable, Any]] = field(
        default=(None, {}), init=False, repr=False
    )

    def for_channel(self, channel: ChannelId | None) -> AgentSettings:
        return self.now.for_channel(channel)

    def derived(self, channel: ChannelId | None, work: Callable[[AgentSettings], T]) -> T:
        """What `work` makes of a channel's settings. It is called once until the next reload, so it must be pure."""
        now, (of, known) = self.now, self._derived
        if of is not now:
            self._derived = now, (known := {})
        own = now.for_channel(channel)
        if (key := (id(own), work)) not in known:
            known[key] = work(own)
        return cast("T", known[key])
