"""Each fate of a message in plain words: what it means, and what to do next."""

from gateway.states import Cancelled, Dead, Done, Held, Refusal, Rerun, State, Wait

Words = tuple[str, str | None]

_RESEND = "Have the author send it again."
_REPLAY = "run `buzz-gateway dead-letters replay {letter}`."
_ATTEST = "If the author is one of the owner's agents, run `buzz-gateway enroll` for it."
_ALLOW = "To admit this author, see BUZZ_ACP_RESPOND_TO and BUZZ_ACP_RESPOND_TO_ALLOWLIST."
_CHECK_RELAY = "If this lasts, run `buzz-gateway doctor` to check the relay."

NEVER_SEEN = (
    "It did not mention the agent, or was in a channel that the agent is not in or does not follow.",
    "It was sent before the agent's first start, or the service has not caught up: see `buzz-gateway status`.",
    "The relay never accepted it, or its signature is not valid.",
    "Its record is older than the store keeps.",
    "The service uses another store: check BUZZ_GATEWAY_DATA_DIR and BUZZ_GATEWAY_DATABASE_URL.",
)

WAITS: dict[str, str] = {
    Wait.PAUSED: "paused by its owner",
    Wait.USAGE_LIMIT: "waiting out its provider's usage limit",
    Wait.BUDGET: "waiting because its daily budget is spent",
}

RERUNS: dict[str, str] = {
    Rerun.RESTART: "The service stopped during its turn.",
    Rerun.FAILURE: "Its last turn failed.",
    Rerun.SUPERSEDED: "A newer message interrupted its turn.",
    Rerun.WITHDRAWAL: "Another message of its turn was deleted or cancelled.",
}

FATES: dict[State, dict[str | None, Words]] = {
    State.HELD: {
        None: ("It is held until it can be judged.", None),
        Held.AUTHOR_UNPROVEN: (
            "It is held until a lookup shows whether the author is one of the owner's agents.",
            _CHECK_RELAY,
        ),
        Held.NO_PROFILE: ("It is held because the relay has no profile for the author yet.", _ATTEST),
        Held.CHANNEL_UNKNOWN: ("It is held until the relay says what kind of channel this is.", _CHECK_RELAY),
        Held.EDIT_TARGET: ("It is an edit, held until the original has been fetched.", _CHECK_RELAY),
    },
    State.QUEUED: {None: ("It was admitted, and waits for its turn.", None)},
    State.RUNNING: {None: ("The agent is working on it.", None)},
    State.DONE: {
        None: ("It was dealt with.", None),
        Done.ANSWERED: ("The agent answered it.", None),
        Done.ANSWERED_ITSELF: ("The agent posted its answer itself, with a tool.", None),
        Done.NO_REPLY: ("The agent read it, and chose to say nothing.", None),
        Done.EMPTY: ("The agent ended its turn without an answer.", "Ask again, and see the agent's log."),
        Done.REFUSAL: ("The model declined to answer.", "Ask in other words."),
        Done.TOKEN_LIMIT: ("The model ran out of tokens before it finished.", "Ask it to go on."),
        Done.COMMAND: ("It was a command to the gateway, and was carried out.", None),
        Done.STALE_COMMAND: ("It was a command that came too late to be carried out.", "Send it again."),
        Done.EDIT: ("It was an edit of another message, and needed no turn of its own.", None),
    },
    State.CANCELLED: {
        None: ("It was cancelled.", None),
        Cancelled.OWNER: ("The owner cancelled it with !cancel.", None),
        Cancelled.DELETED: ("It was deleted before it was answered.", None),
        Cancelled.LEFT_CHANNEL: ("The agent left the channel first.", "Add the agent back, and ask again."),
        Cancelled.DROPPED: ("It was a dead letter, and was dropped.", None),
    },
    State.DEAD: {
        None: ("It could not be answered.", f"To try again, {_REPLAY}"),
        Dead.AUTH: ("The agent's provider refused its login.", f"Log the agent in again, then {_REPLAY}"),
        Dead.MODEL: ("The provider does not know the model.", f"Correct BUZZ_ACP_MODEL, then {_REPLAY}"),
        Dead.SETUP: ("The agent is not set up correctly.", f"Mend what the error names, then {_REPLAY}"),
        Dead.EXHAUSTED: ("Every attempt at it failed.", f"Mend what the error names, then {_REPLAY}"),
        Dead.TIMEOUT: (
            "Its turn ran longer than a turn may.",
            f"Raise BUZZ_ACP_MAX_TURN_DURATION if the work needs it, then {_REPLAY}",
        ),
        Dead.UNDELIVERABLE: (
            "The agent answered, but the relay refused the reply.",
            f"See that the agent may post in the channel. To resend the reply, {_REPLAY}",
        ),
        Dead.EXPIRED: ("It waited longer than BUZZ_GATEWAY_MAX_AGE.", f"If it still matters, {_REPLAY}"),
        Dead.OVERFLOW: (
            "Too many messages were waiting in its conversation.",
            f"When the backlog has cleared, {_REPLAY}",
        ),
    },
    State.REFUSED: {
        None: ("It was not admitted.", None),
        Refusal.NOT_SIBLING: ("The author is neither the owner nor one of the owner's agents.", _ALLOW),
        Refusal.NOT_ALLOWED: ("The agent does not answer this author here.", _ALLOW),
        Refusal.NO_RULE: ("It matches no subscription rule.", "`buzz-gateway check` shows the rules."),
        Refusal.NOT_A_REQUEST: ("It asks nothing of the agent, as with a gateway's own notice.", None),
        Refusal.NOT_THE_AUTHOR: ("It edits or deletes a message that its sender may not change.", None),
        Refusal.BUSY: (
            "It came during a turn, and the agent is set to drop such messages.",
            "Set BUZZ_ACP_DEDUP=queue to keep them.",
        ),
        Refusal.LOOP_LIMIT: (
            "Only agents had been asking in this channel, for BUZZ_GATEWAY_LOOP_LIMIT turns in a row.",
            "A message from a person starts the count again.",
        ),
        Refusal.AUTHOR_LIMIT: ("Its author had too many messages waiting.", _RESEND),
        Refusal.HELD_LIMIT: ("Too many messages from unproven authors were held.", _ATTEST),
        Refusal.INBOX_FULL: ("The agent's inbox was full.", "`buzz-gateway status` shows the backlog."),
        Held.AUTHOR_UNPROVEN: (
            "No lookup showed in time whether the author is one of the owner's agents.",
            f"Check the relay with `buzz-gateway doctor`. {_RESEND}",
        ),
        Held.NO_PROFILE: ("The author has no profile, so could not be proven.", _ATTEST),
        Held.CHANNEL_UNKNOWN: ("The relay did not say in time what kind of channel this is.", _RESEND),
        Held.EDIT_TARGET: ("It is an edit, and the original could not be fetched.", _RESEND),
    },
}


def explain(state: str, reason: str | None, letter: str | None = None) -> Words:
    fates = FATES[State(state)]
    meaning, advice = fates.get(reason, fates[None])
    return meaning, advice and advice.format(letter=letter)
