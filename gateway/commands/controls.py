"""Events that steer the gateway and never reach a worker: commands, approvals and the live view's controls."""

from collections.abc import Awaitable, Callable
from functools import partial

from gateway.commands.table import COMMANDS, Commands, Who
from gateway.config.live import LiveSettings
from gateway.gate.commands import (
    ALWAYS,
    Command,
    after_mentions,
    is_for_others,
    parse_command,
    split_decision,
)
from gateway.gate.gate import Gate
from gateway.intake.recorder import Changes, Recorder
from gateway.model.channel import Channel
from gateway.model.question import Decision, PostedQuestion
from gateway.model.reasons import Done
from gateway.model.states import State
from gateway.nostr import kinds
from gateway.nostr.event import Event
from gateway.nostr.ids import ChannelId
from gateway.nostr.markers import POST_TAG, is_from_workflow, is_notice, written_for
from gateway.nostr.threads import thread_of
from gateway.outbox.activity import Activity
from gateway.outbox.live_view.controls import CancelTurn
from gateway.relay.community import Community
from gateway.turns.questions import Questions
from gateway.turns.scheduler import Scheduler

_REACTIONS = {"✅": True, "❌": False}
_EMOJI_STYLE = "\ufe0f"


class Controls:
    def __init__(
        self,
        settings: LiveSettings,
        gate: Gate,
        community: Community,
        commands: Commands,
        questions: Questions,
        scheduler: Scheduler,
        activity: Activity,
        recorder: Recorder,
    ) -> None:
        self._settings = settings
        self._gate = gate
        self._community = community
        self._commands = commands
        self._questions = questions
        self._scheduler = scheduler
        self._activity = activity
        self._recorder = recorder

    def recognise(
        self, event: Event, channel: Channel | None, *, in_followed_thread: bool, is_live: bool
    ) -> Callable[[], Awaitable[bool]] | None:
        """What to do about an authentic event, if it is a control. That says whether it was recorded as new."""
        # Such an event has somebody else's words, so it has none of the rights of the key that signed it.
        if written_for(event) or is_from_workflow(event):
            return None
        posted = channel and event.kind in kinds.CHAT and self._questions.replied_to_by(event, channel)
        if channel and posted and not is_notice(event) and self._gate.passes(event, channel):
            if parse_command(split_decision(event.content)[0], self._community.own_names) is None:
                return partial(self._reply_to_question, posted, event, channel)
            in_followed_thread = True  # Whoever has been asked can say `!cancel` without a mention too.
        if event.kind == kinds.OBSERVER_FRAME and event.pubkey == self._settings.now.owner:
            return partial(self._obey_live_view, event)
        if event.kind == kinds.REACTION and self._may_try_to_decide(event):
            return partial(self._decide_by_reaction, event)
        if channel is None or event.kind not in (kinds.MESSAGE, kinds.FORUM_COMMENT) or is_notice(event):
            return None
        me = self._gate.me
        # Refreshes a stale name in the background: the agent may have been renamed, or the last fetch failed.
        self._community.profiles.unasked([me])
        if "!" not in event.content:
            return None
        names = self._community.own_names
        text, words = split_decision(event.content)
        if (command := parse_command(text, names)) is None:
            return None
        if COMMANDS[command].who is Who.APPROVER and self._may_try_to_decide(event):
            return partial(self._decide_by_reply, event, channel, command, words)
        if not self._commands.may_use(command, event):
            return None
        if not (self._commands.is_in_charge(event) or self._gate.is_admitted_person(event, channel)):
            return None
        # Nobody says a command to a colleague, so it needs no name in a group DM either.
        is_addressed = channel.is_group_dm or self._gate.is_addressed(event, channel, in_followed_thread)
        if is_addressed and not is_for_others(event, me, names):
            return partial(self._commands.obey, command, event, channel, is_live=is_live)
        return None

    def expects_reply_in(self, channel: ChannelId) -> bool:
        return self._questions.expects_reply_in(channel)

    def awaits_approval_in(self, channel: ChannelId) -> bool:
        return self._questions.awaits_approval_in(channel)

    async def _reply_to_question(self, posted: PostedQuestion, event: Event, channel: Channel) -> bool:
        entry = self._gate.entry(event, channel, State.DONE, Done.REPLY_TO_QUESTION)
        text = after_mentions(event.content, self._community.own_names)
        if (is_new := await self._questions.take_reply(posted, entry, text)) is not None:
            return is_new
        # The turn that asked has gone on, so the reply starts another.
        if (request := self._gate.judge(event, channel, in_followed_thread=True)) is None:
            return False
        request.prompt_tag = "reply to your earlier question"
        return bool(await self._recorder.commit(Changes([request], questions_answered=[posted.post])))

    def _may_try_to_decide(self, event: Event) -> bool:
        """While a request is open, a person who may not approve it is heard too, so as to be told."""
        if event.pubkey in self._settings.now.deciders:
            return True
        return self._questions.awaits_approval_in(event.channel) and not event.value(POST_TAG)

    async def _decide_by_reaction(self, event: Event) -> bool:
        allow, targets = _REACTIONS.get(event.content.rstrip(_EMOJI_STYLE)), event.values("e")
        if allow is not None and targets:
            await self._questions.decide(targets[-1], Decision(allow, by=event.pubkey))
        return False

    async def _decide_by_reply(
        self, event: Event, channel: Channel, command: Command, words: set[str]
    ) -> bool:
        thread, allow = thread_of(event), command is Command.APPROVE
        request = min(words - {ALWAYS}, default=thread.parent if thread else "")
        if await self._questions.decide(request, Decision(allow, by=event.pubkey, stands=ALWAYS in words)):
            return await self._commands.record_decision(event, channel)
        # Unless a message is picked, the app replies to the thread's first one, and tags nobody.
        is_meant = self._gate.is_addressed(event, channel) or self._questions.is_asking_in(request)
        may_be_told = self._commands.may_use(command, event) or self._gate.is_admitted_person(event, channel)
        return is_meant and may_be_told and await self._commands.obey(command, event, channel)

    async def _obey_live_view(self, event: Event) -> bool:
        control = self._activity.read_control(event)
        if isinstance(control, CancelTurn):
            was_running = await self._scheduler.cancel_in_channel(control.channel)
            self._activity.control_result(control, "sent" if was_running else "no_active_turn")
        elif control is not None:
            self._activity.control_result(
                control, self._scheduler.switch_model(control.channel, control.model)
            )
        return False
