"""Edits that mention the agent: fetching the edited messages, and judging which of them start a turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from gateway.gate.gate import Gate
from gateway.intake.recorder import amended_by
from gateway.model.message import Entry
from gateway.model.reasons import Done, Held, Refusal
from gateway.model.states import State
from gateway.nostr import kinds
from gateway.nostr.event import Event, Filter
from gateway.nostr.ids import ChannelId, EventId, Pubkey
from gateway.relay.budget import Lane
from gateway.relay.client import Relay
from gateway.relay.community import Community
from gateway.store import amendments
from gateway.store.database import AgentStore
from gateway.store.transaction import Tx

# Well within one page of the relay's answer: a message that is left off would be taken for deleted.
PER_REQUEST = 50


@dataclass(frozen=True, slots=True)
class Targets:
    on_record: dict[EventId, Pubkey]
    """The authors of the edited messages that the inbox has."""
    fetched: dict[EventId, Event]
    edits: list[Event]
    """Every edit of the fetched messages: a later one need not repeat the mention."""


async def fetch_targets(relay: Relay, store: AgentStore, edits: Sequence[Event]) -> Targets:
    """Raises RelayError."""
    ids = {target for edit in edits if (target := amended_by(edit))}

    def authors(tx: Tx) -> dict[EventId, Pubkey]:
        return {each: row[0] for each in ids if (row := amendments.author_and_channel(tx, each))}

    on_record = await store.run(authors)
    wanted = sorted(ids - on_record.keys())
    filters: list[Filter] = [{"ids": wanted}, {"kinds": [kinds.EDIT], "#e": wanted}]
    found = await relay.query(filters, Lane.CONTEXT, strong=True) if wanted else []
    return Targets(
        on_record,
        {event.id: event for event in found if event.kind != kinds.EDIT},
        [event for event in found if event.kind == kinds.EDIT],
    )


def judge(community: Community, gate: Gate, edits: Sequence[Event], targets: Targets) -> list[Entry]:
    """A verdict for each edit, and an entry for each message that an edit first addressed to the agent."""
    # Newest first: of several edits of one message, the first to be stored gives its text.
    newest_first = sorted(edits, key=lambda edit: edit.created_at)[::-1]
    return [entry for edit in newest_first for entry in _entries(community, gate, edit, targets)]


def _entries(community: Community, gate: Gate, edit: Event, targets: Targets) -> list[Entry]:
    channel, target = community.channel(edit.channel or ChannelId("")), amended_by(edit) or EventId("")
    original = targets.fetched.get(target)
    author = original.pubkey if original and original.channel == channel.id else targets.on_record.get(target)
    if author != edit.pubkey:
        reason = Refusal.NOT_THE_AUTHOR if author else Held.EDIT_TARGET
        return [gate.entry(edit, channel, State.REFUSED, reason)]
    applied = gate.entry(edit, channel, State.DONE, Done.EDIT)
    adds_mention = original and not gate.is_addressed(original, channel)
    entry = gate.judge(original, channel, edit=edit) if original and adds_mention else None
    if entry is None:
        return [applied]
    if entry.state is State.HELD:
        return [gate.entry(edit, channel, State.HELD, entry.reason)]
    return [applied, entry]
