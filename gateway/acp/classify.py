"""What an agent's error or stop reason means. In doubt it is ERROR, which is retried."""

import re
import time

from gateway.acp.agents import AgentProfile
from gateway.acp.answer import Answer
from gateway.acp.jsonrpc import INTERNAL_ERROR, RpcError, dig, string
from gateway.acp.reset_time import read_reset_time
from gateway.model.outcome import Completed, Failure, FailureCause, FailureKind, Outcome, StopReason

_READ_LIMIT = 4000
_RESOURCE_NOT_FOUND = -32002

# Values of Claude's and the bundled assistant's `errorKind`, Codex's `codexErrorInfo`, goose's `reason` and
# opencode's `errorName`.
_LABELS = {
    "authentication_failed": FailureKind.AUTH,
    "unauthorized": FailureKind.AUTH,
    "ProviderAuthError": FailureKind.AUTH,
    "oauth_org_not_allowed": FailureKind.AUTH,
    "cloud_credential_error": FailureKind.AUTH,
    "billing_error": FailureKind.USAGE_LIMIT,
    "usageLimitExceeded": FailureKind.USAGE_LIMIT,
    "usage_limit_exceeded": FailureKind.USAGE_LIMIT,
    "credits_exhausted": FailureKind.USAGE_LIMIT,
    "model_not_found": FailureKind.MODEL,
    "bad_setup": FailureKind.SETUP,
    "contextWindowExceeded": FailureKind.CONTEXT,
    "context_window_exceeded": FailureKind.CONTEXT,
    "ContextOverflowError": FailureKind.CONTEXT,
}
_LABEL_KEYS = ("errorKind", "codexErrorInfo", "codex_error_info", "reason", "errorName")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_THROTTLE = _any_of("not your usage limit", "temporarily limiting requests")
_NO_CREDIT = _any_of(
    r"credit balance is too low|insufficient[ _](credits|quota|balance|funds)|credits?[ _]exhausted|billing_error",
    r"out of (usage )?credits|add funds|payment required|plan and billing details",
    r"requires more credits",
)
_USAGE_LIMIT = _any_of(
    _NO_CREDIT.pattern,
    r"(hit|reached) your [\w'’ .-]{0,40}(?<!rate )limit|(hit|reached) your [\w'’ -]{0,30}(budget|cap|quota)\b",
    r"usage limit|(session|daily|weekly|monthly|spend(ing)?|\d-hour) limit reached|out of (extra )?usage",
    r"usage credits|usage allocation has been disabled|seat type doesn.t include (extra )?usage",
    r"exceeded your (current|daily|weekly|monthly) quota|exhausted your (daily quota|capacity)",
    r"quota exceeded\. check your plan|quota exceeded.{0,200}per day",
    r"(free|daily|monthly) [\w ]{0,20}quota (exceeded|has been)",
    r"you.ve (hit|reached) your (?![^.·]{0,40}rate limit)|(weekly|monthly) limit exhausted|key limit exceeded",
    r"you have no quota|exceeded your [\w ]{0,30}allowance|budget has been exceeded",
)
_AUTH = _any_of(
    r"Re-authenticate|API Error: 401|(?<!proxy )Authentication required|llm auth:|\b401 Unauthorized",
    r"OAuth (session|token) (has )?(expired|been revoked)|please run /login|not logged in|(sign|log)(g?ing)? ?in again",
    r"(invalid|incorrect) (x-)?api[ -]key|API key (not valid|expired|is missing)|No LLM provider configured",
    r"token could not be refreshed|refresh token (was|has|is) (been |already )?(revoked|expired|used|invalid)",
    r"authorization is required|invalid_grant|invalid (bearer|access) token|organization has been disabled",
    r"(authentication|security) token [\w ]{0,30}(invalidated|expired)|refresh token has already been used",
    r"OAuth token revoked|\bauthentication_error|invalid authentication credentials|API key (is )?invalid",
    r"no (auth credentials|API key) found|missing API key|could not load the default credentials",
)
_MODEL = _any_of(
    r"model[ _]?not[ _]?found|models/\S{1,100} is not found|\bmodel (\S{1,100} )?(does not exist|is not supported)",
    r"(unknown|invalid|unsupported) model:|not a valid model ID|model identifier is invalid",
    r"\bmodel \S{1,100} not found|not_found_error\W{1,9}message\W{1,9}model:",
    r"issue with the selected model|Requested entity was not found",
)
_CONTEXT = _any_of(
    r"prompt (is|as) too long|context[ _](length[ _])?exceeded|maximum context length",
    r"exceeds the context window|ran out of room in the model|input token count .{0,30}exceeds",
    r"input is too long for|exceeds? (the available )?context (limit|size)",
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
_STATUS = r"(API Error:|HTTP|status( code)?:?|\"code\":|^|error:) ?"
_IMAGE = _any_of(
    r"image[\w .]{0,40} exceeds?\b|could not process image|(invalid|unsupported) image",
    r"image[\w ]{0,20} too large|image is not valid|too (many images|much media)|request payload size exceeds",
    r"image does not match|unable to process input image|not represent a valid image",
    rf"request[ _](entity )?too[ _]large(?! for)|{_STATUS}413\b",
)
_REFUSED_REQUEST = _any_of(rf"{_STATUS}400\b")
_PASSING_CAUSES = (
    (
        _any_of(
            _THROTTLE.pattern, rf"rate[ _-]?limit|too many requests|resource.{{1,12}}exhausted|{_STATUS}429\b"
        ),
        FailureCause.RATE_LIMIT,
    ),
    (
        _any_of(
            r"\bE(CONN[A-Z]+|TIMEDOUT|NOTFOUND|AI_AGAIN|NETUNREACH|HOSTUNREACH)\b|fetch failed|socket hang up",
            r"connection[ _]?(error|refused|reset|failed|closed|stalled|timed out)|network error|request timed out",
            r"(cannot|could not|unable to) connect|stream[ _]?disconnected|error sending request",
        ),
        FailureCause.NETWORK,
    ),
    (
        _any_of(
            r"overloaded|at capacity|high demand|service unavailable|bad gateway|server[ _]?(had an )?error",
            rf"{_STATUS}5\d\d\b",
        ),
        FailureCause.OVERLOAD,
    ),
)
# Gemini gives the HTTP status as the error's code. Its 500 can be any failure of its own.
_CAUSE_BY_CODE = {413: FailureCause.IMAGE, 429: FailureCause.RATE_LIMIT} | dict.fromkeys(
    (502, 503, 504, 529), FailureCause.OVERLOAD
)
_STOP_REASONS = {
    "end_turn": StopReason.END_TURN,
    "refusal": StopReason.REFUSAL,
    "max_tokens": StopReason.TOKEN_LIMIT,
    "max_turn_requests": StopReason.TOKEN_LIMIT,
}


def classify_error(error: RpcError, *, now: float, zone: str | None = None) -> Failure:
    """Class a JSON-RPC error from the agent by its data, its wording and its code. `zone` is the worker's TZ."""
    parts = (error.message, error.data, dig(error.data, "message"), dig(error.data, "details"))
    text = ": ".join(part[:_READ_LIMIT] for part in parts if isinstance(part, str) and part)
    kind, reset_at, cause = _kind_of(error, text), None, None
    labelled = " ".join([text, *_labels(error)])
    if kind is FailureKind.USAGE_LIMIT:
        reset_at = read_reset_time(text, now=now, local=zone)
        cause = FailureCause.NO_CREDIT if reset_at is None and _NO_CREDIT.search(labelled) else None
    elif kind is FailureKind.ERROR and dig(error.data, "restartable") is not True:
        cause = _cause_in(labelled) or _CAUSE_BY_CODE.get(error.code)
    return Failure(kind, f"{text or 'The agent gave no reason'} (code {error.code})", reset_at, cause)


def _labels(error: RpcError) -> list[str]:
    """Codex gives some labels as the only key of an object."""
    values = (dig(error.data, key) for key in _LABEL_KEYS)
    labels = (next(iter(value), None) if isinstance(value, dict) else value for value in values)
    return [label[:100] for label in labels if isinstance(label, str)]


def _cause_in(text: str) -> FailureCause | None:
    if _IMAGE.search(text := text[: 2 * _READ_LIMIT]):
        return FailureCause.IMAGE
    if _REFUSED_REQUEST.search(text):
        return None
    return next((cause for pattern, cause in _PASSING_CAUSES if pattern.search(text)), None)


def _kind_of(error: RpcError, text: str) -> FailureKind:
    # With `restartable`, Codex quotes the log of a crashed inner process, which can say anything.
    if dig(error.data, "restartable") is True or _THROTTLE.search(text):
        return FailureKind.ERROR
    worded = next((kind for pattern, kind in _WORDINGS if pattern.search(text)), None)
    for label in _labels(error):
        if label in _LABELS:
            return worded if worded is FailureKind.USAGE_LIMIT else _LABELS[label]
    if worded is None and error.code == _RESOURCE_NOT_FOUND:
        return FailureKind.SESSION_LOST
    return worded or FailureKind.ERROR


def judge_error(error: RpcError, answer: Answer, profile: AgentProfile, *, zone: str | None) -> Outcome:
    """The outcome of a prompt that the agent answered with an error."""
    if dig(error.data, "errorKind") == "max_output_tokens":
        return Completed(answer.text_before(error.message), StopReason.TOKEN_LIMIT)
    if profile.streams_errors:
        answer.drop_last_message()
    return classify_error(error, now=time.time(), zone=zone)


def judge_result(
    result: object, answer: Answer, profile: AgentProfile, *, denied: bool, zone: str | None = None
) -> Outcome:
    """The outcome of a prompt that has a result. `denied` says that a permission was refused in it."""
    reason = (string(dig(result, "stopReason")) or "none").lower()
    if answer.flagged_as_failed:
        return _judge_flagged(answer)
    if message := string(dig(result, "_meta", "codebuddy.ai/errorMessage")):
        return classify_error(RpcError(INTERNAL_ERROR, message), now=time.time(), zone=zone)
    if reason == "cancelled":
        # Some agents take a refusal as the end of the turn. A retry would only ask again.
        return (
            answer.completed()
            if denied
            else Failure(FailureKind.ERROR, "The agent cancelled the turn itself")
        )
    if reason not in _STOP_REASONS:
        return Failure(FailureKind.ERROR, f"The agent ended the turn with an unknown stop reason: {reason}")
    if reason == "refusal" and profile.invents_lost_sessions and not answer.text:
        return Failure(FailureKind.SESSION_LOST, "The agent no longer has the session")
    # Anyone in the chat can make a model say these words, so they never earn more than a retry.
    if error_text := answer.take_error_text():
        return Failure(FailureKind.ERROR, error_text, cause=_cause_in(error_text))
    if profile.hides_errors and not (answer.has_model_text or answer.has_tool_call):
        detail = (
            "The agent said nothing, which is all that it shows of an error. Check its login and its model"
        )
        return Failure(FailureKind.ERROR, detail)
    return answer.completed(_STOP_REASONS[reason])


def _judge_flagged(answer: Answer) -> Outcome:
    """Only the agent's own words count here, not the model's. Logins and limits come as real errors."""
    if "reason: max_output_tokens" in answer.notice:
        return answer.completed(StopReason.TOKEN_LIMIT)
    for pattern, kind in ((_CONTEXT, FailureKind.CONTEXT), (_MODEL, FailureKind.MODEL)):
        if pattern.search(answer.notice):
            return Failure(kind, answer.notice)
    return Failure(
        FailureKind.ERROR,
        answer.notice or "The agent flagged the turn as failed",
        cause=_cause_in(answer.notice),
    )


def spoils_session(outcome: Outcome) -> bool:
    """Whether another prompt in the same session would only end the same way."""
    if isinstance(outcome, Failure):
        gone = outcome.kind in (FailureKind.CONTEXT, FailureKind.SESSION_LOST)
        return gone or outcome.cause is FailureCause.IMAGE or _CONTEXT.search(outcome.detail) is not None
    return isinstance(outcome, Completed) and outcome.stop is StopReason.TOKEN_LIMIT
