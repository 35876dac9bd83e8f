"""The tools that set, list and cancel schedules."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, ClassVar
from zoneinfo import ZoneInfo

import msgspec
from msgspec import Meta

from gateway.acp.jsonrpc import Json
from gateway.model import timing
from gateway.model.changes import ScheduleRefused
from gateway.model.message import Destination, Message
from gateway.model.schedule import (
    ID_LENGTH,
    MAX_CHAIN,
    MAX_SCHEDULES,
    STANDING,
    Firing,
    Schedule,
    ScheduleLimit,
    ScheduleState,
)
from gateway.model.states import Trust
from gateway.model.text import duration, one_line, timestamp
from gateway.nostr.identity import Identity
from gateway.outbox import marks, notices
from gateway.outbox.compose import add_notice, people_who_asked
from gateway.store import channels, schedules
from gateway.store.transaction import Tx
from gateway.tools.call import LIMITED, Call
from gateway.tools.errors import ToolError
from gateway.tools.tool import Tool

_MAX_TEXT = 4000
# The list holds every schedule's text, and has to fit in a model's context.
_LISTED_CHARACTERS = 40_000


class SetSchedule(Tool):
    """Do something later, once or repeatedly. This is the only way to keep a promise such as "I will check again in
    an hour". At that time you get `text` as a new request from the person who is asking now. A one-off is answered in
    this thread, and a repeat in a new thread each time. Give exactly one of `in_seconds`, `at` and `cron`. Confirm the
    result's time to the asker."""

    read_only: ClassVar[bool] = False
    text: Annotated[
        str,
        Meta(
            max_length=_MAX_TEXT,
            description="What to do then. Make it complete: you may remember nothing else.",
        ),
    ]
    in_seconds: Annotated[int, Meta(ge=0, le=2**40, description="Once, this long from now.")] = 0
    at: Annotated[str, Meta(max_length=100, description="Once, at a time such as 2030-01-31T09:00.")] = ""
    cron: Annotated[
        str,
        Meta(
            max_length=200,
            description="Repeatedly, at most every 5 minutes. Five fields, such as `0 9 * * MON-FRI`.",
        ),
    ] = ""
    timezone: Annotated[
        str,
        Meta(max_length=100, description="For `at` and `cron`, such as Europe/Berlin. Default: your team's."),
    ] = ""

    async def run(self, call: Call) -> Json:
        place, messages, trust = call.scope.destination, call.scope.messages, call.scope.trust
        if place is None or not messages:
            raise ToolError("A schedule needs somebody who asked for it, and this turn has nobody.")
        if trust.is_outsider:
            raise ToolError(
                "A turn for a guest or a workflow cannot set a schedule. Say that you cannot do this."
            )
        if not self.text.strip():
            raise ToolError("`text` is empty. Say what is to be done.")
        if sum(map(bool, (self.in_seconds, self.at.strip(), self.cron.strip()))) != 1:
            raise ToolError("Give exactly one of `in_seconds`, `at` and `cron`.")
        top_level = Destination.top_of(call.channel(place.channel))
        creator, firing = _least_trusted(messages)[-1], Firing.of(messages[0])
        if firing and self.cron.strip():
            raise ToolError("A turn that a schedule started may set one one-off, but no repeat.")
        # A turn that is run again makes its calls again, and must not set the same schedule twice.
        asked = msgspec.json.encode([call.relay.identity.pubkey, messages[0].event.id, self])
        schedule_id = hashlib.sha256(asked).hexdigest()[:ID_LENGTH]
        session = messages[0].conversation.partition("/")[2] or (place.thread and place.thread.root)

        def write(tx: Tx) -> Json | str:
            earlier = schedules.get(tx, schedule_id)
            if earlier and earlier.state in (*STANDING, ScheduleState.FIRED):
                return _describe(earlier) | {"note": "You had already set this, so it was not set again."}
            try:
                zone = timing.zone_named(self.timezone) if self.timezone.strip() else call.settings.timezone
                cron, due_at = self._timing(zone, now=tx.now)
            except ValueError as error:
                if isinstance(error, timing.TooOften):
                    tx.announce(ScheduleRefused(ScheduleLimit.INTERVAL))
                return str(error)
            if refusal := _past_limits(tx, call.relay.identity, messages, firing):
                return refusal
            schedule = Schedule(
                id=schedule_id,
                text=self.text.strip().replace("\0", "\ufffd"),
                cron=cron,
                zone=zone,
                due_at=due_at,
                creator=creator.asker,
                trust=trust,
                from_agent=creator.from_agent,
                sibling_of=creator.sibling_of,
                to=top_level if cron else place,
                session=schedule_id if cron else session or (firing.schedule if firing else schedule_id),
                origin=messages[0].event.id,
                link=0 if cron else 1 + (firing.link if firing else 0),
                created_at=tx.now,
            )
            schedules.add(tx, schedule)
            result = _describe(schedule) | {"next_in": duration(due_at - tx.now)}
            if 0 < call.settings.exit_after_inactivity < due_at - tx.now:
                result["warning"] = (
                    "You stop when idle. If you are stopped then, this runs at your next start."
                )
            return result

        # A refusal is returned, since raising it would undo its notice and its count.
        if isinstance(result := await call.store.run(write), str):
            raise ToolError(result)
        return result

    def _timing(self, zone: ZoneInfo, *, now: float) -> tuple[str | None, float]:
        if not self.cron.strip():
            due_at = now + self.in_seconds if self.in_seconds else timing.read_time(self.at, zone)
            timing.check_ahead(due_at, zone, now=now)
            return None, due_at
        cron = timing.read_cron(self.cron)
        if (first := timing.next_time(cron, zone, after=now)) is None:
            raise ValueError("No day matches that expression. Check its day, month and weekday.")
        return cron, first


class ListSchedules(Tool):
    """Your schedules, soonest first."""

    async def run(self, call: Call) -> Json:
        standing = await call.store.run(schedules.standing)
        reachable = call.channels
        found = [each for each in standing if call.trusted or each.to.channel in reachable]
        limit = _LISTED_CHARACTERS // max(len(found), 1)
        return {
            "schedules": [
                _describe(each)
                | {"text": each.text if len(each.text) <= limit else each.text[:limit] + "…"}
                | {"channel": each.to.channel, "creator": each.creator}
                for each in found
            ]
        }


class CancelSchedule(Tool):
    """End a schedule for good."""

    read_only: ClassVar[bool] = False
    id: Annotated[str, Meta(max_length=100, description="From `schedule` or `list_schedules`.")]

    async def run(self, call: Call) -> Json:
        schedule = await call.store.run(schedules.get, one_line(self.id, 100).strip("`").lower())
        if schedule is None or not (call.trusted or schedule.to.channel in call.channels):
            raise ToolError("There is no such schedule within your reach. See list_schedules.")
        askers = {message.asker for message in _least_trusted(call.scope.messages)}
        # A key can also speak with less trust than it has, as when another agent hands on a guest's request.
        had_more = schedule.trust.is_full or (schedule.from_agent and call.scope.trust.is_outsider)
        if not call.trusted and (askers != {schedule.creator} or had_more):
            raise ToolError(f"{LIMITED}, so you can cancel only that person's own schedules.")
        if not await call.store.run(schedules.cancel, schedule.id):
            return {"id": schedule.id, "state": schedule.state, "note": "It had already ended."}
        return {"id": schedule.id, "state": ScheduleState.CANCELLED}


def _least_trusted(messages: Sequence[Message]) -> list[Message]:
    least = Trust.least(message.trust for message in messages)
    return [message for message in messages if message.trust is least]


def _past_limits(
    tx: Tx, identity: Identity, messages: Sequence[Message], firing: Firing | None
) -> str | None:
    first = messages[0]
    if channels.get(tx, first.channel) is None:
        return "You are no longer in this channel."
    if firing and (earlier := schedules.set_for(tx, first.event.id)):
        return f"A turn that a schedule started may set only one more, and this one has set {earlier[0].id}."
    if firing and firing.link >= MAX_CHAIN:
        tx.announce(ScheduleRefused(ScheduleLimit.CHAIN))
        if marks.is_first_end_of_chain(tx, firing.schedule):
            text, people = notices.chain_ended(MAX_CHAIN), people_who_asked(messages)
            add_notice(tx, identity, text, Destination.of(messages), tagging=people)
        return (
            f"{MAX_CHAIN} one-offs have followed each other, which is the limit. Report how things stand now."
        )
    if len(schedules.standing(tx)) >= MAX_SCHEDULES:
        tx.announce(ScheduleRefused(ScheduleLimit.COUNT))
        return f"You have {MAX_SCHEDULES} schedules, which is the limit. One has to be cancelled first."
    return None


def _describe(schedule: Schedule) -> Json:
    fields: Json = {"id": schedule.id, "state": schedule.state}
    if schedule.next:
        fields |= {"next": schedule.next, "next_at": timestamp(schedule.due_at)}
    if schedule.cron:
        fields |= {"cron": schedule.cron, "repeats": schedule.repeats}
    return fields
