"""Every reason that a message can be in its state for, one row each.

A row has the stored word, what `why` says that it means, `why`'s advice, and the notice that the chat is given.
Its class gives the state. Only a dead letter can be replayed.
"""

from enum import StrEnum
from typing import Self

from gateway.model.states import State

_RESEND = "Have the author send it again."
_REPLAY = "run `buzz-gateway dead-letters replay {letter}`."
_ATTEST = "If the author is one of the owner's agents, run `buzz-gateway enroll` for it."
_ALLOW = (
    "To admit this author, see BUZZ_ACP_RESPOND_TO, and BUZZ_ACP_RESPOND_TO_ALLOWLIST or BUZZ_GATEWAY_TEAM_CHANNEL. "
    "A channel's own file beats the agent's."
)
_CHECK_RELAY = "If this lasts, run `buzz-gateway doctor` to check the relay."
_CHECK_TEAM = (
    "`buzz-gateway doctor` checks that the agent is in the channel that BUZZ_GATEWAY_TEAM_CHANNEL names."
)
_KEPT = "Your message is kept: `!retry` runs it again."
_WAITS = "Your message is kept, and waits until {until}."


class Reason(StrEnum):
    meaning: str
    advice: str | None
    notice: str
    """Empty if the chat is not told. It never quotes an agent's error, which can hold URLs, paths and keys."""

    def __new__(cls, word: str, meaning: str = "", advice: str | None = None, notice: str = "") -> Self:
        row = str.__new__(cls, word)
        row._value_, row.meaning, row.advice, row.notice = word, meaning, advice, notice
        return row


# fmt: off
class Held(Reason):
    AUTHOR_UNPROVEN = (
        "author_unproven", "It is held until a lookup shows whether the author is one of the owner's agents.",
        _CHECK_RELAY)
    NO_PROFILE = "no_profile", "It is held because the relay has no profile for the author yet.", _ATTEST
    CHANNEL_UNKNOWN = "channel_unknown", "It is held until the relay says what kind of channel this is.", _CHECK_RELAY
    TEAM_UNKNOWN = "team_unknown", "It is held until the relay says who is in the team channel.", _CHECK_TEAM
    EDIT_TARGET = "edit_target", "It is an edit, held until the original has been fetched.", _CHECK_RELAY


class Refusal(Reason):
    NOT_SIBLING = "not_sibling", "The author is neither the owner nor one of the owner's agents.", _ALLOW
    NOT_ALLOWED = "not_allowed", "The agent does not answer this author here.", _ALLOW
    DENIED = "denied", "The author is on the deny list.", "To admit this author, see BUZZ_GATEWAY_DENYLIST."
    FOR_GUEST = (
        "for_guest", "Another agent wrote it for a guest, and this agent admits no guests here.",
        "Only BUZZ_ACP_RESPOND_TO=anyone admits guests, and never in a DM.")
    NO_RULE = "no_rule", "It matches no subscription rule.", "`buzz-gateway check` shows the rules."
    NOT_A_REQUEST = "not_a_request", "It asks nothing of the agent, as with a gateway's own notice."
    NOT_THE_AUTHOR = "not_the_author", "It edits or deletes a message that its sender may not change."
    READ_ONLY = (
        "read_only", "The agent is a guest in that channel, and the relay lets no guest post.",
        "Ask an admin of the channel to make it a bot or a member.")
    BUSY = (
        "busy", "It came during a turn, and the agent is set to drop such messages.",
        "Set BUZZ_ACP_DEDUP=queue to keep them.")
    LOOP_LIMIT = (
        "loop_limit", "Only agents had been asking in this channel, for BUZZ_GATEWAY_LOOP_LIMIT turns in a row.",
        "A message from a person starts the count again.",
        "⏸️ Only agents have asked for my last {limit} turns here, which looks like a loop. "
        "I will not answer agents in this channel until a person writes.")
    AUTHOR_LIMIT = "author_limit", "Its author had too many messages waiting.", _RESEND
    HELD_LIMIT = "held_limit", "Too many messages from unproven authors were held.", _ATTEST
    INBOX_FULL = "inbox_full", "The agent's inbox was full.", "`buzz-gateway status` shows the backlog."
    # A held message that runs out of time is refused with the word that it was held under.
    AUTHOR_UNPROVEN = (
        "author_unproven", "No lookup showed in time whether the author is one of the owner's agents.",
        f"Check the relay with `buzz-gateway doctor`. {_RESEND}")
    NO_PROFILE = "no_profile", "The author has no profile, so could not be proven.", f"{_ATTEST} {_ALLOW}"
    CHANNEL_UNKNOWN = "channel_unknown", "The relay did not say in time what kind of channel this is.", _RESEND
    TEAM_UNKNOWN = "team_unknown", "The relay did not say in time who is in the team channel.", _CHECK_TEAM
    EDIT_TARGET = "edit_target", "It is an edit, and the original could not be fetched.", _RESEND


class Done(Reason):
    ANSWERED = "answered", "The agent answered it."
    ANSWERED_ITSELF = "answered_itself", "The agent posted its answer itself, with a tool."
    ALREADY_ANSWERED = (
        "already_answered", "The relay already had the agent's answer to it, which this store did not know of.",
        "That is expected after a restore from backup. Otherwise, look for another gateway with this key.")
    NO_REPLY = "no_reply", "The agent read it, and chose to say nothing."
    EMPTY = (
        "empty", "The agent ended its turn without an answer.", "Ask again, and see the agent's log.",
        "⚠️ I finished without writing an answer. Ask again if you still need one.")
    REFUSAL = (
        "refusal", "The model declined to answer.", "Ask in other words.",
        "⚠️ The model declined to go on with this request.")
    TOKEN_LIMIT = (
        "token_limit", "The model ran out of tokens before it finished.", "Ask it to go on.",
        "⚠️ I reached the model's limit for one turn before I had finished. Ask me to go on.")
    COMMAND = "command", "It was a command to the gateway, and was carried out."
    STALE_COMMAND = "stale_command", "It was a command that came too late to be carried out.", "Send it again."
    REPLY_TO_QUESTION = "reply_to_question", "It replied to the agent's question, within the turn that asked."
    EDIT = "edit", "It was an edit of another message, and needed no turn of its own."


class Cancelled(Reason):
    OWNER = "owner", "The owner or an admin cancelled it."
    AUTHOR = "author", "Its author cancelled it with !cancel."
    DELETED = "deleted", "It was deleted before it was answered."
    LEFT_CHANNEL = "left_channel", "The agent left the channel first.", "Add the agent back, and ask again."
    UNSCHEDULED = "unscheduled", "Its schedule was cancelled while it waited."
    DROPPED = "dropped", "It was a dead letter, and was dropped."


class Dead(Reason):
    AUTH = (
        "auth", "The agent's provider refused its login.", f"Log the agent in again, then {_REPLAY}",
        "⚠️ I cannot answer: authentication with my model provider failed. "
        f"To log in again, go to the gateway's host and {{login_hint}}. {_KEPT}")
    MODEL = (
        "model", "The provider does not know the model.", f"Correct BUZZ_ACP_MODEL, then {_REPLAY}",
        f"⚠️ I cannot answer: my provider does not know {{model}}. Choose another with `BUZZ_ACP_MODEL`. {_KEPT}")
    SETUP = (
        "setup", "The agent is not set up correctly.", f"Mend what the error names, then {_REPLAY}",
        f"⚠️ I cannot answer: I am not set up correctly. `buzz-gateway doctor` says how to fix it. {_KEPT}")
    REPOSITORY = (
        "repository", "Its repository could not be fetched or checked out.",
        f"Check BUZZ_GATEWAY_REPOSITORY and the gateway's access to it, then {_REPLAY}",
        "⚠️ I cannot fetch or check out the repository that I work in here. "
        f"`buzz-gateway dead-letters list` shows git's error. {_KEPT}")
    EXHAUSTED = (
        "exhausted", "Every attempt at it failed.", f"Mend what the error names, then {_REPLAY}",
        f"⚠️ I could not answer this, and have stopped trying. {_KEPT}")
    TIMEOUT = (
        "timeout", "Its turn ran longer than a turn may.",
        f"Raise BUZZ_ACP_MAX_TURN_DURATION if the work needs it, then {_REPLAY}",
        f"⚠️ I was stopped at my time limit for one turn, {{turn_cap}}. {_KEPT}")
    NOT_ADMITTED = (
        "not_admitted", "Its author was no longer admitted when its turn came.",
        f"If the author should be answered, admit them again, then {_REPLAY}")
    UNDELIVERABLE = (
        "undeliverable", "The agent answered, but the relay refused the reply.",
        f"See that the agent may post in the channel. To resend the reply, {_REPLAY}")
    EXPIRED = (
        "expired", "It waited longer than BUZZ_GATEWAY_MAX_AGE.", f"If it still matters, {_REPLAY}",
        f"⚠️ This waited too long for me to start on it. {_KEPT}")
    OVERFLOW = (
        "overflow", "Too many messages were waiting in its conversation.", f"When the backlog has cleared, {_REPLAY}",
        f"⚠️ Too many messages are waiting for me here, so I set this one and later ones aside. {_KEPT}")


class Rerun(Reason):
    """Why a message that a worker may already have acted on is queued again. The notice goes in its next prompt."""

    RESTART = "restart", "The service stopped during its turn.", None, "an earlier attempt was cut short by a restart"
    FAILURE = "failure", "Its last turn failed.", None, "an earlier attempt was cut short by a failure"
    SUPERSEDED = (
        "superseded", "A newer message interrupted its turn.", None,
        "an earlier attempt was cut short by a newer request")
    WITHDRAWAL = (
        "withdrawal", "Another message of its turn was deleted or cancelled.", None,
        "an earlier attempt was cut short because another message in it was withdrawn")


class Postponed(Reason):
    """Why a queued message waits while the agent answers others. It does not age meanwhile."""

    AGENT_BUDGET = (
        "agent_budget", "It was put off because the agent's budget was spent, and lifted only for the owner.",
        "Wait, or raise the budget in the agent's file and reload.",
        "⏳ I have used my {period} budget. " + _WAITS)
    CHANNEL_BUDGET = (
        "channel_budget", "It was put off because its channel's budget was spent.",
        "Wait, or raise the budget in the channel's file under BUZZ_GATEWAY_CHANNELS_DIR and reload.",
        "⏳ I have used this channel's {period} budget. " + _WAITS)
    PERSON_BUDGET = (
        "person_budget", "It was put off because its author's budget was spent.",
        "Wait, or raise BUZZ_GATEWAY_PERSON_DAILY_USD, which the channel's file may set too, and reload.",
        "⏳ You have used your {period} budget with me. " + _WAITS)
    GUEST_SHARE = (
        "guest_share", "It was put off because its author, a guest, had used half of a budget.",
        "Wait, or raise the budget and reload.",
        "⏳ You have used your share of my {period} budget. " + _WAITS)


class Wait(Reason):
    """Why an agent starts no turn. Its queued messages do not age meanwhile."""

    PAUSED = (
        "paused", "paused by its owner or an admin", None,
        "⏸️ I have been paused. Your message is kept, and I will answer when I am resumed.")
    USAGE_LIMIT = (
        "usage_limit", "waiting out its provider's usage limit", None,
        "⏳ I have reached my provider's usage limit. Your message is kept; I try again at {until}.")
    BUDGET = (
        "budget", "waiting because its budget is spent", None,
        "⏳ I have used my {period} budget. Your message is kept, and waits until {until}.")


class Origin(Reason):
    """Where a message came from, if its author does not tell that. It is a step of the message's story."""

    SCHEDULE = "schedule", "A schedule made it in its creator's name, so it is not on the relay."
    LISTED_IN_DM = (
        "listed_in_dm", "It is a direct message, and being listed admits its author only in channels.",
        "Set BUZZ_GATEWAY_ALLOWLIST_DMS=true, or have the author ask in a channel.")
    GUEST_IN_DM = (
        "guest_in_dm", "It is a direct message, and BUZZ_ACP_RESPOND_TO=anyone admits guests only in channels.",
        "Have the author ask in a channel.")
    NOT_IN_TEAM = (
        "not_in_team", "Its author was none of the team channel's people.",
        "Add them as a member to the channel that BUZZ_GATEWAY_TEAM_CHANNEL names, and have them ask again.")
    UNOWNED_WORKFLOW = (
        "unowned_workflow", "It is a workflow's message, from a relay too old to name the workflow's owner.",
        "Upgrade the relay. Or add the author, which is the relay's key, to BUZZ_ACP_RESPOND_TO_ALLOWLIST in "
        "allowlist mode: that admits everybody's workflows.")
# fmt: on


# For each state: its reasons, and what to say of a reason that only a newer release knows.
_STATES: dict[State, tuple[type[Reason], str, str | None]] = {
    State.HELD: (Held, "It is held until it can be judged.", None),
    State.QUEUED: (Postponed, "It was admitted, and waits for its turn.", None),
    State.RUNNING: (Reason, "The agent is working on it.", None),
    State.DONE: (Done, "It was dealt with.", None),
    State.CANCELLED: (Cancelled, "It was cancelled.", None),
    State.DEAD: (Dead, "It could not be answered.", f"To try again, {_REPLAY}"),
    State.REFUSED: (Refusal, "It was not admitted.", None),
}


def explain(state: str, reason: str | None, letter: str | None = None) -> tuple[str, str | None]:
    """What a stored state and reason mean, and what to do next."""
    rows, meaning, advice = _STATES[State(state)]
    if row := next((row for row in rows if row == reason), None):
        meaning, advice = row.meaning, row.advice
    return meaning, advice and advice.format(letter=letter)
