"""What to ask the relay for in one channel."""

from gateway.acp.questions import SETTLED_BY_MODE
from gateway.config.settings import AgentSettings
from gateway.model.channel import Channel
from gateway.nostr import kinds
from gateway.nostr.event import Filter
from gateway.nostr.ids import Pubkey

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


def channel_filters(settings: AgentSettings, channel: Channel, *, watch_for_people: bool) -> list[Filter]:
    interest = settings.rules.interest(channel.id)
    if interest is None:
        return []
    # Commands are plain messages, whatever the rules want.
    wanted = {kinds.MESSAGE, *(interest.kinds or _ANY_KIND)}
    messages: Filter = {"kinds": sorted(wanted)}
    if interest.require_mention and not (channel.is_dm or settings.follow_threads or watch_for_people):
        messages["#p"] = [settings.keys.pubkey]
    filters = [messages, {"kinds": list(AMENDMENTS)}]
    if deciders := approvers(settings):
        # A reaction tags nobody, and a reply need not.
        filters.append({"kinds": [kinds.REACTION, kinds.MESSAGE, kinds.FORUM_COMMENT], "authors": deciders})
    return filters


def approvers(settings: AgentSettings) -> list[Pubkey]:
    """Who is asked for permission: nobody in a mode that never asks."""
    if settings.permission_mode in SETTLED_BY_MODE:
        return []
    return list(dict.fromkeys([*([settings.owner] if settings.owner else []), *sorted(settings.approvers)]))
