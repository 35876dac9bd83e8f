"""What the settings mean for one channel: what to ask the relay for, and whom to admit."""

from collections.abc import Callable
from functools import partial

from gateway.config.live import LiveSettings
from gateway.config.settings import AgentSettings, SessionPolicy
from gateway.gate.gate import Policy
from gateway.gate.modes import Audience
from gateway.model.channel import Channel
from gateway.nostr import kinds
from gateway.nostr.event import Filter
from gateway.nostr.ids import ChannelId, Pubkey

AMENDMENTS = (*kinds.DELETIONS, kinds.EDIT)
# The relay's store answers no query without kinds, so "any kind" has to be a list: messages, pins, bookmarks,
# reminders, diffs, canvases, jobs, forums, workflow runs and huddles.
_ANY_KIND = frozenset(
    (
        *kinds.CHAT,
        *range(40004, 40009),
        kinds.CANVAS,
        *range(43001, 43007),
        *range(46001, 46013),
        *range(48100, 48107),
    )
)


def gate_policy(
    live: LiveSettings, has_person: Callable[[ChannelId, Pubkey], bool | None]
) -> Callable[[ChannelId], Policy]:
    return partial(live.derived, work=partial(_policy, has_person))


def _policy(has_person: Callable[[ChannelId, Pubkey], bool | None], own: AgentSettings) -> Policy:
    is_in_team = partial(has_person, own.team_channel) if own.team_channel else None
    audience = Audience(
        own.respond_to,
        own.owner,
        own.respond_to_allowlist,
        own.allowlist_dms,
        own.denylist,
        own.admins,
        is_in_team,
    )
    return Policy(audience, own.rules, own.session_policy is SessionPolicy.THREAD)


def channel_filters(
    settings: AgentSettings, channel: Channel, *, watch_for_people: bool, may_ask: bool, is_asking: bool
) -> list[Filter]:
    """`may_ask` is whether a turn there may ask for permission, and `is_asking` whether one is."""
    interest = settings.rules.interest(channel.id)
    if interest is None:
        return []
    # Commands are plain messages, whatever the rules want.
    wanted = {kinds.MESSAGE, *(interest.kinds or _ANY_KIND)}
    messages: Filter = {"kinds": sorted(wanted)}
    if interest.require_mention and not (channel.is_dm or settings.follow_threads or watch_for_people):
        messages["#p"] = [settings.keys.pubkey]
    filters = [messages, {"kinds": list(AMENDMENTS)}]
    if may_ask and (deciders := settings.deciders):
        # A reaction tags nobody, and a reply need not.
        decisions: Filter = {"kinds": [kinds.REACTION, kinds.MESSAGE, kinds.FORUM_COMMENT]}
        filters.append(decisions if is_asking else decisions | {"authors": deciders})
    return filters
