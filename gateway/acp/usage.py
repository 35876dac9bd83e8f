"""Each turn's usage, from agents that report the turn, the session or some of each."""

from collections import Counter
from typing import Any

from gateway.acp.agents import AgentProfile
from gateway.acp.events import Event, UsageReport
from gateway.acp.jsonrpc import dig, numbers
from gateway.model.outcome import Usage

_Counts = dict[str, float]

_IN_RESULT = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "total_tokens": "totalTokens",
    "cache_read_tokens": "cachedReadTokens",
    "cache_write_tokens": "cachedWriteTokens",
}


class UsageMeter:
    """The counters of one session in one worker."""

    def __init__(self, profile: AgentProfile, *, resumed: bool, spent_usd: float | None = None) -> None:
        self._scope = profile.usage_scope
        self._starts_at_zero = not (resumed and profile.totals_survive_resume)
        self._resumed = resumed
        self._reported: _Counts = {}
        """Running totals received since the last turn ended."""
        self._baseline: _Counts = {} if spent_usd is None else {"cost_usd": spent_usd}
        self._requests: Counter[str] = Counter()
        """The sum of the single requests that were reported since then."""
        self._sums: _Counts = {}
        self._has_turns = False

    def read(self, event: Event) -> None:
        if isinstance(event, UsageReport):
            self._reported |= event.totals
            self._requests.update(_tokens_in_result(event.request))

    def begin_turn(self) -> None:
        if self._resumed and not self._has_turns:
            # What is reported on resuming was spent, and counted, before.
            self._baseline, self._reported = self._baseline | self._reported, {}
            self._requests.clear()
        self._has_turns = True

    def model_changed(self) -> None:
        # An agent that counts the session builds a new model client, and with it new counters.
        if self._scope == "session":
            self._baseline = {}

    @property
    def spent_usd(self) -> float | None:
        return self._baseline.get("cost_usd")

    def end_turn(self, results: list[object], *, used_tools: bool) -> Usage | None:
        """Settle a turn, given the result of each prompt that it took."""
        totals, self._reported = self._reported, {}
        counted = [_tokens_in_result(dig(result, "usage")) for result in results]
        turn = {name: sum(each.get(name, 0) for each in counted) for counts in counted for name in counts}
        turn, self._requests = turn or dict(self._requests), Counter()
        if "input_tokens" in totals:
            turn = {}
        elif self._scope == "session":
            totals, turn = totals | counted[-1], {}
        if not totals and not turn:
            return None
        for name, count in turn.items():
            self._sums[name] = self._sums.get(name, 0) + count
        growth, exact = self._growth(totals)
        turn |= growth
        has_tokens = "input_tokens" in turn and "output_tokens" in turn
        cumulative = ({} if self._resumed else self._sums) | self._baseline
        figures: dict[str, Any] = turn | {f"cumulative_{name}": n for name, n in cumulative.items()}
        figures = {name: float(n) if name.endswith("usd") else int(n) for name, n in figures.items()}
        misses_requests = self._scope == "last_request" and used_tools
        return Usage(**figures, reliable=exact and has_tokens and not misses_requests)

    def _growth(self, totals: _Counts) -> tuple[_Counts, bool]:
        growth, exact = {}, True
        for name, total in totals.items():
            before = self._baseline.get(name, 0 if self._starts_at_zero else None)
            if before is None:
                exact = False
            elif total < before:  # The counter restarted: at least this much was used since.
                growth[name], exact = total, False
            else:
                growth[name] = round(total - before, 9)
        self._baseline |= totals
        return growth, exact


def _tokens_in_result(usage: object) -> _Counts:
    counts = numbers(usage, _IN_RESULT)
    if "input_tokens" not in counts or "output_tokens" not in counts:
        return counts
    plain = counts["input_tokens"] + counts["output_tokens"]
    cached = counts.get("cache_read_tokens", 0) + counts.get("cache_write_tokens", 0)
    # Only the total shows whether an agent counts cached tokens beside its input or within it.
    if counts.get("total_tokens", plain + cached) >= plain + cached:
        counts["input_tokens"] += cached
    if plain + cached == 0:
        counts["total_tokens"] = 0  # Codex gives the size of a full context as the total of a failed turn.
    return counts
