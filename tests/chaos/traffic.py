"""Who writes what to whom, and what must become of each message."""

import asyncio
import itertools
import math
from collections import defaultdict
from enum import Enum
from functools import partial

from gateway.nostr.attestation import attest
from gateway.nostr.threads import under
from tests.support.chat import setting
from tests.support.people import OWNER, keys_for, message, profile

# The documented limits. Even if nothing were answered until the end, the traffic would stay within them.
WAITING_IN_A_CONVERSATION = 500
HELD_FOR_AN_AUTHOR = 20
HELD_FOR_AN_AGENT = 1000

MESSAGES_PER_POISON = 2000
MESSAGES_PER_BAD_POST = 500
MESSAGES_PER_LATE_RESULT = 200
MESSAGES_PER_ONE_OFF = 100
MESSAGES_PER_REPEAT = 1000


class Role(Enum):
    OWNER = "the owner"
    ATTESTED = "siblings, attested"
    PROFILED = "siblings, by profile"
    STRANGER = "strangers with a profile"
    FACELESS = "strangers without one"
    IMPOSTOR = "strangers with a borrowed attestation"
    POISON = "poison"
    LATE = "with a late result"
    ONE_OFF = "that set a one-off"
    REPEAT = "that set a repeat"
    BANNED = "whose answer the relay refuses"
    STUCK = "whose answer the relay always fails on"


ADMITTED = (Role.OWNER, Role.ATTESTED, Role.PROFILED, Role.LATE)
SCHEDULING = (Role.ONE_OFF, Role.REPEAT)
SIBLINGS = (Role.ATTESTED, Role.PROFILED)
UNPROVEN = (Role.STRANGER, Role.FACELESS, Role.IMPOSTOR)
_SHARES_OF_HELD = {Role.PROFILED: 0.5, Role.STRANGER: 0.2, Role.FACELESS: 0.2, Role.IMPOSTOR: 0.1}


class Traffic:
    """`sent` has each role's events by id."""

    def __init__(self, relay, agents, folder, chance, *, messages):
        self.relay = relay
        self.agents = agents
        self.sent = {role: {} for role in Role}
        self._chance = chance
        self._gates = (folder / f"gate-{number}" for number in itertools.count())
        self._plan = _roles(messages, chance)
        self._roots = defaultdict(list)
        # One more than is needed leaves room for the messages that a campaign adds to the plan.
        channels = math.ceil(messages / len(agents) / WAITING_IN_A_CONVERSATION) + 1
        places = [
            (agent, relay.create_channel(owner=OWNER, bots=[agent]))
            for _ in range(channels)
            for agent in agents
        ]
        self._places = itertools.cycle(places)
        self._channel_of = {agent.pubkey: channel for agent, channel in places}
        # An agent cannot tell a late result from an answer during a prompt, so each has a session to itself.
        self._quiet_places = [
            (agent, relay.create_channel(owner=OWNER, bots=[agent]))
            for agent in chance.choices(agents, k=self._plan.count(Role.LATE))
        ]
        self.spoil_answers()

    def spoil_answers(self):
        for role, error in (
            (Role.BANNED, "blocked: not allowed"),
            (Role.STUCK, "error: internal server error"),
        ):
            self.relay.faults.refuse_events(error, partial(self._answers, role))

    def _answers(self, role, event):
        return event.content.removeprefix("answered ") in self.sent[role]

    @property
    def left(self):
        return len(self._plan)

    def ids(self, *roles):
        return {event_id for role in roles for event_id in self.sent[role]}

    def send(self, count):
        """The next messages of the plan. A few keep their worker busy, so that faults find turns to cut."""
        for _ in range(min(count, self.left)):
            role, text = self._plan.pop(), "hello"
            if role is Role.POISON:
                text = "[[crash]]"
            elif role is Role.LATE:
                text = f"[[background {self._gate_opening_within(3)}]]"
            elif role in SCHEDULING:
                when = (
                    {"in_seconds": self._chance.randint(1, 3)}
                    if role is Role.ONE_OFF
                    else {"cron": "*/5 * * * *"}
                )
                text = setting(f"[[wait {self._gate_opening_within(4)}]] [[say fired]]", **when)
            elif self._chance.random() < 0.1:
                text = f"[[wait {self._gate_opening_within(0.5)}]]"
            self._post(role, text, *(self._quiet_places.pop() if role is Role.LATE else next(self._places)))

    def _gate_opening_within(self, seconds):
        gate = next(self._gates)
        asyncio.get_running_loop().call_later(self._chance.uniform(0.05, seconds), gate.touch)
        return gate

    def ask(self, agent, text="are you there?"):
        return self._post(Role.OWNER, text, agent, self._channel_of[agent.pubkey])

    def ask_and_hold(self, agent):
        """Returns a message, and the function that lets its turn end."""
        gate = next(self._gates)
        return self.ask(agent, f"[[wait {gate}]]"), gate.touch

    def _post(self, role, text, agent, channel):
        author, tags = self._author(role)
        roots = self._roots[channel]
        in_thread = bool(roots) and self._chance.random() < 0.2
        if role in (Role.BANNED, Role.STUCK, *SCHEDULING):
            # In a thread of its own, so that no other message shares its answer or waits behind it.
            tags += under(self.relay.inject(message(OWNER, to=None, channel=channel))).tags()
        elif in_thread:
            tags += under(self._chance.choice(roots[:2])).tags()
        event = self.relay.inject(message(author, text, to=agent, channel=channel, tags=tags))
        self.sent[role][event.id] = event
        if role is Role.OWNER and not in_thread:
            roots.append(event)
        return event

    def _author(self, role):
        if role not in (*SIBLINGS, *UNPROVEN):
            return OWNER, []
        number, written = divmod(len(self.sent[role]), HELD_FOR_AN_AUTHOR)
        author = keys_for(f"{role.name} {number}")
        if not written and role in (Role.PROFILED, Role.STRANGER):
            self.relay.inject(profile(author, owner=OWNER if role is Role.PROFILED else None))
        attested = {Role.ATTESTED: author, Role.IMPOSTOR: keys_for("ATTESTED 0")}.get(role)
        return author, [attest(OWNER, attested.pubkey)] if attested else []


def _roles(messages, chance):
    held = min(messages // 5, HELD_FOR_AN_AGENT)
    roles = [role for role, share in _SHARES_OF_HELD.items() for _ in range(int(held * share))]
    roles += [Role.POISON] * math.ceil(messages / MESSAGES_PER_POISON) + [Role.ATTESTED] * (messages // 4)
    roles += [Role.BANNED, Role.STUCK] * math.ceil(messages / MESSAGES_PER_BAD_POST)
    roles += [Role.LATE] * (math.ceil(messages / MESSAGES_PER_LATE_RESULT) + 2)
    roles += [Role.ONE_OFF] * (messages // MESSAGES_PER_ONE_OFF + 3)
    roles += [Role.REPEAT] * math.ceil(messages / MESSAGES_PER_REPEAT)
    roles += [Role.OWNER] * (messages - len(roles))
    chance.shuffle(roles)
    return roles
