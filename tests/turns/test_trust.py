"""A message never gains rights, over seeded sequences of all that can happen to two agents of one owner."""

import contextlib
import random
from collections import Counter
from functools import partial

import pytest

from gateway.gate.gate import Gate
from gateway.gate.recheck import Recheck
from gateway.gate.siblings import SiblingLookups
from gateway.intake.interests import gate_policy
from gateway.intake.recorder import Changes, Recorder
from gateway.model.changes import LookupWanted
from gateway.model.outcome import Completed, Failure, FailureKind
from gateway.model.plan import SavedSession
from gateway.model.states import State, Trust
from gateway.nostr import kinds
from gateway.nostr.attestation import attest
from gateway.nostr.event import decode_event, encode_json
from gateway.nostr.threads import under
from tests.support.agent import agent_settings
from tests.support.people import AGENT, CHANNEL, OWNER, SIBLING, keys_for, message, profile
from tests.turns.rig import running_rig

FIRST, SECOND, THIRD, RELAY = map(keys_for, ("first", "second", "third", "relay"))
PEOPLE = (OWNER, FIRST, SECOND, THIRD)
RANK = list(Trust).index


class Profiles:
    def __init__(self, chance):
        self.chance = chance

    async def fetch(self, authors, *, timeout):
        everyone = [*map(profile, PEOPLE), *(profile(each, owner=OWNER) for each in (AGENT, SIBLING))]
        return everyone if self.chance.random() < 0.7 else None


class Agent:
    def __init__(self, world, keys, folder):
        self.world, self.keys, self.folder = world, keys, folder
        self.mode, self.owner, self.listed, self.denied = "anyone", OWNER, [FIRST], []
        self.stack = contextlib.AsyncExitStack()
        self.sessions = {}
        folder.mkdir()

    @property
    def env(self):
        attestation = encode_json(attest(OWNER, self.keys.pubkey)).decode()
        listed = {"BUZZ_ACP_RESPOND_TO_ALLOWLIST": ",".join(each.pubkey for each in self.listed)}
        return {
            "BUZZ_PRIVATE_KEY": self.keys.nsec,
            "BUZZ_ACP_AGENT_OWNER": self.owner.pubkey,
            "BUZZ_ACP_RESPOND_TO": self.mode,
            "BUZZ_GATEWAY_DENYLIST": ",".join(each.pubkey for each in self.denied),
            "BUZZ_GATEWAY_LOOP_LIMIT": 0,
            "BUZZ_GATEWAY_MAX_AGE": 10**8,  # An answer is dated by the real clock.
            "BUZZ_AUTH_TAG": attestation if self.owner is OWNER else "",
            **(listed if self.mode == "allowlist" else {}),
        }

    def most_trust_of(self, event):
        """The rules, written apart from the code that is tested. None for a message that must not run."""
        author, limit = self.world.origins[event.id]
        if author is self.owner:
            own = Trust.OWNER
        elif author in self.denied:
            return None
        elif author in (AGENT, SIBLING) and self.owner is OWNER:
            own = Trust.SIBLING
        else:
            own = Trust.LISTED if self.mode == "allowlist" and author in self.listed else Trust.GUEST
        most = max(own, limit, key=RANK)
        return None if most is Trust.GUEST and self.mode != "anyone" else most

    async def restart(self):
        await self.stack.aclose()
        self.wanted, self.checked = [], 0
        self.lookups = SiblingLookups(self.owner.pubkey, Profiles(self.world.chance), self._found)
        self.rig = rig = await self.stack.enter_async_context(
            running_rig(self.folder, self._recheck, **self.env)
        )
        rig.store.listen(LookupWanted, lambda wanted: self.wanted.append(wanted.author))
        self.recorder = Recorder(rig.live, rig.store, rig.identity, rig.community, rig.metrics, self.lookups)

    def _recheck(self, live):
        self.gate = Gate(
            self.keys.pubkey, gate_policy(live, None), self.lookups.is_sibling, lambda: RELAY.pubkey
        )
        return Recheck(self.gate, self.lookups)

    async def _found(self, findings):
        pass

    async def change_settings(self):
        chance = self.world.chance
        self.mode = chance.choice(["owner-only", "allowlist", "anyone", "anyone"])
        self.owner = OWNER if chance.random() < 0.85 else SECOND
        self.listed = chance.sample([FIRST, SECOND, THIRD], chance.randint(1, 2))
        self.denied = chance.sample([*PEOPLE, AGENT, SIBLING], chance.randint(0, 1))
        if chance.random() < 0.4:
            await self.restart()
            return
        self.rig.live.now = agent_settings(BUZZ_ACP_LAZY_POOL=True, **self.env)
        self.lookups.set_owner(self.owner.pubkey)

    async def hear(self, event):
        channel = self.rig.community.channel(CHANNEL)
        if (entry := self.gate.judge(event, channel)) and entry.state is State.HELD:
            await self.lookups.look_up([entry.author])
            entry = self.gate.judge(event, channel)
        amendments = [event] if event.kind in (kinds.EDIT, kinds.DELETION) else []
        await self.recorder.commit(Changes([entry] if entry else [], amendments))

    @property
    def running(self):
        return next((run for run in self.rig.runs if not run.is_settled.is_set()), None)

    async def steer(self):
        if run := self.running:
            more = await self.rig.store.run(self.rig.planner.claim_more, run.plan, how="steered into")
            run.plan = run.plan.with_batch([*run.plan.batch, *more])
            self.check(run, more)

    async def end_turn(self):
        if not (run := self.running):
            await self.rig.advance(10)
            return
        other = self.world.other(self)
        outcome = (
            Completed("@Other go on") if self.world.chance.random() < 0.8 else Failure(FailureKind.ERROR, "")
        )
        run.end(
            outcome, names={other.keys.pubkey: "Other"}, session=SavedSession(run.session, run.plan.setup, 1)
        )
        await self.rig.settle()
        rows = await self.rig.rows(
            f"SELECT event FROM outbox WHERE turn = '{run.plan.id}' AND purpose = 'reply'"
        )
        for answer in (decode_event(data) for (data,) in rows):
            self.world.origins[answer.id] = (self.keys, Trust.OWNER if run.most.is_full else run.most)
            assert not answer.value("auth") or run.most.is_full
            self.world.said.append(answer)
            await other.hear(answer)

    async def check_new_turns(self):
        if self.wanted:
            await self.lookups.look_up(list(set(self.wanted)))
            self.wanted.clear()
        await self.rig.settle()
        for run in self.rig.runs[self.checked :]:
            run.session, run.most = (
                run.plan.session.session_id if run.plan.session else run.plan.id,
                Trust.OWNER,
            )
            assert not self.sessions.setdefault(run.session, set()) & self.world.withdrawn(self)
            self.check(run, run.plan.batch)
        self.checked = len(self.rig.runs)

    def check(self, run, messages):
        for each in messages:
            most = self.most_trust_of(each.event)
            assert most is not None, "a message ran whose author is not admitted"
            run.most = max(run.most, most, key=RANK)
            self.sessions[run.session].add(each.event.id)
            self.world.seen[run.plan.trust, each.from_agent] += 1
        assert RANK(run.plan.trust) >= RANK(run.most)


class World:
    def __init__(self, seed, folder):
        self.chance, self.origins, self.said, self.seen = random.Random(seed), {}, [], Counter()
        self.agents = [Agent(self, AGENT, folder / "a"), Agent(self, SIBLING, folder / "b")]
        self.deleted = {agent: set() for agent in self.agents}

    def other(self, agent):
        return self.agents[agent is self.agents[0]]

    def withdrawn(self, agent):
        return self.deleted[agent]

    async def say(self, agent):
        author, chance = self.chance.choice(PEOPLE), self.chance
        tags = under(chance.choice(self.said[-4:])).tags() if self.said and chance.random() < 0.6 else []
        if is_workflow := chance.random() < 0.2:
            tags += [["buzz:workflow", "true"], ["buzz:workflow-owner", author.pubkey]]
            tags += [["buzz:workflow-mention", agent.keys.pubkey]]
        event = message(RELAY if is_workflow else author, to=agent.keys, tags=tags, at=agent.rig.clock.now())
        self.origins[event.id] = (author, Trust.WORKFLOW if is_workflow else Trust.OWNER)
        self.said.append(event)
        await agent.hear(event)

    async def amend(self, agent):
        rows = await agent.rig.rows("SELECT event, state FROM inbox WHERE state IN ('queued', 'running')")
        if not rows:
            return
        data, state = self.chance.choice(rows)
        target = decode_event(data)
        author, _ = self.origins[target.id]
        if author in (AGENT, SIBLING) and state == "queued" and self.chance.random() < 0.7:
            # A guest's turn of the other agent edits what an earlier turn posted.
            self.origins[target.id] = (author, Trust.GUEST)
            tags = [["e", target.id], ["buzz:gateway", "for", "guest"]]
            await agent.hear(message(author, "new", to=None, kind=kinds.EDIT, tags=tags))
        else:
            self.deleted[agent].add(target.id)
            await agent.hear(message(agent.owner, "", to=None, kind=kinds.DELETION, tags=[["e", target.id]]))

    async def step(self):
        agent = self.chance.choice(self.agents)
        steps = [
            partial(self.say, agent),
            agent.end_turn,
            agent.steer,
            partial(self.amend, agent),
            agent.change_settings,
        ]
        await self.chance.choices(steps, [5, 6, 2, 2, 1.5])[0]()
        for each in self.agents:
            await each.check_new_turns()


@pytest.mark.parametrize("seed", range(4))
async def test_no_message_gains_rights_whatever_happens(tmp_path, seed):
    world = World(seed, tmp_path)
    try:
        for agent in world.agents:
            await agent.restart()
        for _ in range(250):
            await world.step()
    finally:
        for agent in world.agents:
            await agent.stack.aclose()

    assert {(Trust.OWNER, False), (Trust.SIBLING, True), (Trust.GUEST, True)} <= world.seen.keys()
