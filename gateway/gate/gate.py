"""Judging one authentic event: the rules first, then its author. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from gateway.gate.commands import names_agent, names_anybody
from gateway.gate.modes import Audience
from gateway.gate.rules import Rules
from gateway.model.channel import Channel
from gateway.model.handover import trust_limit
from gateway.model.message import Entry
from gateway.model.reasons import Held, Origin, Refusal
from gateway.model.states import State, Trust
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId, Pubkey
from gateway.nostr.markers import POST_TAG, is_from_workflow, is_notice, is_unowned_workflow, workflow_owner
from gateway.nostr.threads import thread_of


class Policy(NamedTuple):
    """What the settings say about one channel."""

    audience: Audience
    rules: Rules
    session_per_thread: bool = False


@dataclass(frozen=True, slots=True)
class Gate:
    me: Pubkey
    policy: Callable[[ChannelId], Policy]
    is_sibling: Callable[[Pubkey, Event], bool | None]
    relay_key: Callable[[], Pubkey | None] = lambda: None
    own_names: Callable[[], Sequence[str]] = tuple

    def judge(
        self, event: Event, channel: Channel, *, in_followed_thread: bool = False, edit: Event | None = None
    ) -> Entry | None:
        """None for an event that is not meant for this agent, and so is not worth a record.

        `edit` is the author's edit that added the mention to this event.
        """
        is_tagged = self.is_mentioned(event, channel)
        if not kinds.can_start_turn(event.kind) or is_notice(event):
            return self.entry(event, channel, State.REFUSED, Refusal.NOT_A_REQUEST) if is_tagged else None

        addressed = edit is not None or self.is_addressed(event, channel, in_followed_thread)
        if event.kind == kinds.EDIT:
            # The rules are applied to the edited message, once that has been fetched.
            tag = "" if is_tagged else None
        else:
            shown = msgspec.structs.replace(event, content=edit.content) if edit else event
            tag = self.policy(channel.id).rules.match(shown, channel.id, mentioned=addressed)
        if tag is None:
            is_recorded = addressed and event.kind != kinds.EDIT
            return self.entry(event, channel, State.REFUSED, Refusal.NO_RULE) if is_recorded else None

        entry = self.judge_author(event, channel, edit or event)
        entry.prompt_tag, entry.edit = tag, edit
        if entry.state is not State.REFUSED and channel.is_read_only(self.me):
            entry.state, entry.reason = State.REFUSED, Refusal.READ_ONLY
        elif event.kind == kinds.EDIT and entry.state is State.QUEUED:
            entry.state, entry.reason = State.HELD, Held.EDIT_TARGET
        return entry

    def is_mentioned(self, event: Event, channel: Channel) -> bool:
        # The app tags everybody on each message of a DM, so in a group only the text says who is meant.
        if channel.is_group_dm:
            return names_agent(event.content, self.me, self.own_names())
        return event.has_tag("p", self.me)

    def is_addressed(self, event: Event, channel: Channel, in_followed_thread: bool = False) -> bool:
        if self.is_mentioned(event, channel) or (in_followed_thread and self._may_follow(event, channel)):
            return True
        # A DM of two needs no mention. Another gateway's answer is left out, or two agents would reply for ever.
        return channel.is_dm and not channel.is_group_dm and not (event.value(POST_TAG) and thread_of(event))

    def passes(self, event: Event, channel: Channel, edit: Event | None = None) -> bool:
        """Whether the text is this agent's, or that of an author who would be admitted on what is already known.

        A workflow is admitted as its owner, but anyone may have supplied its text.
        """
        limit = trust_limit(event, edit)
        if limit is Trust.WORKFLOW or is_from_workflow(event):
            return False
        if (
            limit is Trust.GUEST
            and self.policy(channel.id).audience.judge_for_guest(channel.type) is not limit
        ):
            return False
        return event.pubkey == self.me or self.judge_author(event, channel, event).state is State.QUEUED

    def verdict(
        self, author: Pubkey, event: Event, edit: Event | None, channel: Channel, sibling: bool | None
    ) -> Trust | Held | Refusal:
        """`author` is whom the event speaks for, and `sibling` what is proven of them."""
        audience = self.policy(channel.id).audience
        verdict, limit = audience.judge(author, channel.type, sibling), trust_limit(event, edit)
        if not isinstance(verdict, Trust):
            return verdict
        if event.pubkey != self.me and (author != event.pubkey or self._is_relayed(event, verdict)):
            if event.pubkey in audience.denied:
                return Refusal.DENIED
            verdict = Trust.least([verdict, Trust.WORKFLOW])
        return (
            audience.judge_for_guest(channel.type) if limit is Trust.GUEST else Trust.least([verdict, limit])
        )

    def is_admitted_person(self, event: Event, channel: Channel) -> bool:
        is_speech = event.kind in kinds.CHAT and not is_notice(event)
        return is_speech and self.judge_author(event, channel, event).is_admitted_person

    def is_agent(self, author: Pubkey, evidence: Event, channel: Channel) -> bool:
        """Being taken for an agent gives an author no rights, so the marks are not verified."""
        if author == self.policy(channel.id).audience.owner:
            return False
        is_marked = channel.is_bot(author) or bool(evidence.value("auth") or evidence.value(POST_TAG))
        return is_marked or bool(self.is_sibling(author, evidence))

    def has_thread_sessions(self, channel: Channel) -> bool:
        return self.policy(channel.id).session_per_thread and not channel.is_dm

    def entry(self, event: Event, channel: Channel, state: State, reason: str | None = None) -> Entry:
        thread = thread_of(event)
        root = thread.root if thread else event.id
        own_session = self.has_thread_sessions(channel)
        # Top-level messages share a batch, unless each starts its own session or forum thread.
        place = root if thread or own_session or event.kind == kinds.FORUM_POST else ""
        return Entry(
            event, channel.id, f"{channel.id}/{root}" if own_session else channel.id, place, state, reason
        )

    def _may_follow(self, event: Event, channel: Channel) -> bool:
        others = set(event.values("p")) - {event.pubkey}
        is_for_others = names_anybody(event.content) if channel.is_group_dm else bool(others)
        if is_for_others or event.kind not in kinds.CHAT or is_notice(event):
            return False
        entry = self.judge_author(event, channel, event)
        may_be_teammate = entry.reason is Held.TEAM_UNKNOWN and not self.is_agent(
            event.pubkey, event, channel
        )
        return entry.is_admitted_person or may_be_teammate

    def _is_relayed(self, event: Event, verdict: Trust) -> bool:
        # An operator may have given the relay the owner's own key. Only the mark then tells their messages apart.
        return is_from_workflow(event) or (verdict is not Trust.OWNER and event.pubkey == self.relay_key())

    def judge_author(self, event: Event, channel: Channel, evidence: Event) -> Entry:
        entry = self.entry(event, channel, State.QUEUED)
        entry.speaks_for = workflow_owner(event, relay_key=self.relay_key(), agent=self.me)
        author, owner = entry.author, self.policy(channel.id).audience.owner
        sibling = None if author == owner else self.is_sibling(author, evidence)
        verdict = self.verdict(author, event, evidence, channel, sibling)
        if not isinstance(verdict, Trust):
            entry.state, entry.reason = State.HELD if isinstance(verdict, Held) else State.REFUSED, verdict
            if event.pubkey == self.relay_key() and is_unowned_workflow(event):
                entry.origin = Origin.UNOWNED_WORKFLOW, "the relay did not name its owner"
            elif origin := self.policy(channel.id).audience.why_not(author, channel.type):
                if origin is not Origin.NOT_IN_TEAM:
                    entry.origin = origin, "a channel would admit its author"
                elif not self.is_agent(author, evidence, channel):
                    entry.origin = origin, ""
            return entry
        entry.trust = Trust.least([verdict, Trust.WORKFLOW]) if entry.speaks_for else verdict
        entry.sibling_of = owner if sibling else None
        entry.from_agent = self.is_agent(author, evidence, channel)
        return entry
