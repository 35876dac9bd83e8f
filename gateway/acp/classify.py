"""What an agent's error or stop reason means. In doubt it is ERROR, which is retried."""

import re

from gateway.acp.agents import AgentProfile
from gateway.acp.answer import Answer
from gateway.acp.jsonrpc import RpcError, dig
from gateway.acp.reset_time import read_reset_time
from gateway.model.outcome import Completed, Failure, FailureKind, Outcome, StopReason

_READ_LIMIT = 4000
_RESOURCE_NOT_FOUND = -32002

# Values of Claude's and the bundled assistant's `errorKind`, Codex's `codexErrorInfo`, goose's `reason` and
# opencode's `errorName`.
_LABELS = {
    "authentication_failed": FailureKind.AUTH,
    "unauthorized": FailureKind.AUTH,
    "ProviderAuthError": FailureKind.AUTH,
    "billing_error": FailureKind.USAGE_LIMIT,
    "usageLimitExceeded": FailureKind.USAGE_LIMIT,
    "credits_exhausted": FailureKind.USAGE_LIMIT,
    "model_not_found": FailureKind.MODEL,
    "bad_setup": FailureKind.SETUP,
    "contextWindowExceeded": FailureKind.CONTEXT,
    "ContextOverflowError": FailureKind.CONTEXT,
}


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_THROTTLE = _any_of("not your usage limit", "temporarily limiting requests")
_USAGE_LIMIT = _any_of(
    r"(hit|reached) your [\w -]{0,30}(?<!rate )limit",
    r"usage limit|(session|weekly|monthly|\d-hour) limit reached|out of (extra usage|credits)",
    r"credit balance is too low|insufficient[ _](credits|quota|balance)|usage credits|credits? exhausted",
    r"exceeded your current quota|exhausted your (daily quota|capacity)|quota exceeded\. check your plan",
)
_AUTH = _any_of(
    r"Re-authenticate|API Error: 401|(?<!proxy )Authentication required|llm auth:|\b401 Unauthorized",
    r"OAuth (session|token) (has )?(expired|been revoked)|please run /login",
    r"(invalid|incorrect) (x-)?api[ -]key|API key (not valid|expired|is missing)|No LLM provider configured",
)
_MODEL = _any_of(
    r"model[ _]not[ _]found|models/\S{1,100} is not found|\bmodel (\S{1,100} )?does not exist",
    r"issue with the selected model",
)
_CONTEXT = _any_of(
    r"prompt is too long|context[ _](length[ _])?exceeded|maximum context length",
    r"exceeds the context window|ran out of room in the model|input token count .{0,30}exceeds",
)
_SESSION_LOST = _any_of(r"session (\S{1,100} )?not found|unknown session|please start a new session")

# A limit comes first: its text often suggests logging in to another account.
_WORDINGS = (
    (_USAGE_LIMIT, FailureKind.USAGE_LIMIT),
    (_AUTH, FailureKind.AUTH),
    (_MODEL, FailureKind.MODEL),
    (_CONTEXT, FailureKind.CONTEXT),
    (_SESSION_LOST, FailureKind.SESSION_LOST),
)
_STOP_REASONS = {
    "end_turn": StopReason.END_TURN,
    "refusal": StopReason.REFUSAL,
    "max_tokens": StopReason.TOKEN_LIMIT,
    "max_turn_requests": StopReason.TOKEN_LIMIT,
}


def classify_error(error: RpcError, *, now: float) -> Failure:
    """Class a JSON-RPC error from the agent by its data, its wording and its code."""
    parts = (error.message, error.data, dig(error.data, "message"), dig(error.data, "details"))
    text = ": ".join(part[:_READ_LIMIT] for part in parts if isinstance(part, str) and part)
    kind = _kind_of(error, text)
    reset_at = read_reset_time(text, now=now) if kind is FailureKind.USAGE_LIMIT else None
    return Failure(kind, f"{text or 'The agent gave no reason'} (code {error.code})", reset_at)


def _kind_of(error: RpcError, text: str) -> FailureKind:
    # With `restartable`, Codex quotes the log of a crashed inner process, which can say anything.
    if dig(error.data, "restartable") is True or _THROTTLE.search(text):
        return FailureKind.ERROR
    worded = next((kind for pattern, kind in _WORDINGS if pattern.search(text)), None)
    for key in ("errorKind", "codexErrorInfo", "reason", "errorName"):
        if isinstance(label := dig(error.data, key), str) and label in _LABELS:
            return worded if worded is FailureKind.USAGE_LIMIT else _LABELS[label]
    if worded is None and error.code == _RESOURCE_NOT_FOUND:
        return FailureKind.SESSION_LOST
    return worded or FailureKind.ERROR


def judge_error(error: RpcError, answer: Answer, *, now: float) -> Outcome:
    """The outcome of a prompt that the agent answered with an error."""
    if dig(error.data, "errorKind") == "max_output_tokens":
        return Completed(answer.text_before(error.message), StopReason.TOKEN_LIMIT)
    return classify_error(error, now=now)


def judge_result(result: object, answer: Answer, profile: AgentProfile, *, denied: bool) -> Outcome:
    """The outcome of a prompt that has a result. `denied` says that a permission was refused in it."""
    reason = dig(result, "stopReason")
    reason = reason.lower() if isinstance(reason, str) else "none"
    text = answer.text
    if answer.flagged_as_failed:
        return _judge_flagged(answer)
    if reason == "cancelled":
        # Some agents take a refusal as the end of the turn. A retry would only ask again.
        return (
            Completed(text) if denied else Failure(FailureKind.ERROR, "The agent cancelled the turn itself")
        )
    if reason not in _STOP_REASONS:
        return Failure(FailureKind.ERROR, f"The agent ended the turn with an unknown stop reason: {reason}")
    if reason == "refusal" and profile.invents_lost_sessions and not text:
        return Failure(FailureKind.SESSION_LOST, "The agent no longer has the session")
    # Anyone in the chat can make a model say these words, so they never earn more than a retry.
    if any(re.fullmatch(pattern, text) for pattern in profile.error_texts):
        return Failure(FailureKind.ERROR, text)
    if any(re.fullmatch(pattern, text) for pattern in profile.notice_texts):
        text = ""
    return Completed(text, StopReason.TOKEN_LIMIT if answer.overflowed else _STOP_REASONS[reason])


def _judge_flagged(answer: Answer) -> Outcome:
    """Only the agent's own words count here, not the model's. Logins and limits come as real errors."""
    if "reason: max_output_tokens" in answer.notice:
        return Completed(answer.text, StopReason.TOKEN_LIMIT)
    for pattern, kind in ((_CONTEXT, FailureKind.CONTEXT), (_MODEL, FailureKind.MODEL)):
        if pattern.search(answer.notice):
            return Failure(kind, answer.notice)
    return Failure(FailureKind.ERROR, answer.notice or "The agent flagged the turn as failed")


def spoils_session(outcome: Outcome) -> bool:
    """Whether another prompt in the same session would only end the same way."""
    if isinstance(outcome, Failure):
        gone = outcome.kind in (FailureKind.CONTEXT, FailureKind.SESSION_LOST)
        return gone or _CONTEXT.search(outcome.detail) is not None
    return isinstance(outcome, Completed) and outcome.stop is StopReason.TOKEN_LIMIT
