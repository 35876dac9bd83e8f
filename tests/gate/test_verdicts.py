"""The verdict cache against a plain model of its rules."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gateway.gate.verdicts import Verdict, VerdictCache

CAPACITY = 3
WAITS = [5, 10, 20, 40, 60]
authors = st.sampled_from("abcde")


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = VerdictCache(CAPACITY)
        self.now = 0
        self.model = {}  # Author: verdict, deadline and failures in a row. The least recently used is first.

    @initialize(failures=st.permutations([1, 2, 6]), seconds=st.sampled_from([60, 10, 0]))
    def begin_full(self, failures, seconds):
        for author, times in zip("abc", failures, strict=True):
            self.lookups_fail(author, times)
        self.time_passes(seconds)

    @rule(seconds=st.sampled_from([1, 5, 10, 60, 3599, 3600, 86400]))
    def time_passes(self, seconds):
        self.now += seconds

    @rule(author=authors, verdict=st.sampled_from(Verdict))
    def lookup_ends(self, author, verdict):
        may_go = self._may_go() if author not in self.model and len(self.model) == CAPACITY else set()
        self.cache.remember(author, verdict, now=self.now)
        gone = self.model.keys() - set(self.cache)
        assert len(gone) == bool(may_go)
        assert gone <= may_go
        earlier, _, failures = self.model.get(author, (None, 0, 0))
        failures = failures + 1 if verdict is Verdict.INDETERMINATE else 0
        lasts = {Verdict.SIBLING: 86400, Verdict.NOT_SIBLING: 3600}.get(verdict) or WAITS[:failures][-1]
        if failures and earlier is Verdict.SIBLING:
            verdict, lasts, failures = earlier, 60, 0
        for each in (*gone, author):
            self.model.pop(each, None)
        self.model[author] = (verdict, self.now + lasts, failures)

    @rule(author=authors, times=st.integers(1, 6))
    def lookups_fail(self, author, times):
        for _ in range(times):
            self.lookup_ends(author, Verdict.INDETERMINATE)

    @rule(author=authors)
    def author_writes(self, author):
        expected = None
        if author in self.model:
            verdict, until, _ = self.model[author] = self.model.pop(author)
            if verdict is not Verdict.INDETERMINATE and self.now < until:
                expected = verdict is Verdict.SIBLING
        assert self.cache.is_sibling(author, now=self.now) is expected

    @invariant()
    def only_a_failure_leaves_a_deadline(self):
        assert set(self.cache) == self.model.keys()
        for author, (_, until, failures) in self.model.items():
            assert self.cache.retry_at(author) == (until if failures else None)

    def _may_go(self):
        expired = {
            author: until for author, (_, until, fails) in self.model.items() if fails and until <= self.now
        }
        if expired:
            return {author for author, until in expired.items() if until == min(expired.values())}
        others = [author for author, (verdict, *_) in self.model.items() if verdict is not Verdict.SIBLING]
        return {next(iter(others or self.model))}


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=40, stateful_step_count=20)


def test_a_failed_lookup_leaves_a_lapsed_sibling_standing_for_a_while():
    cache, day = VerdictCache(), 86400
    cache.remember("author", Verdict.SIBLING, now=0)
    assert [cache.is_sibling("author", now=now) for now in (day - 1, day)] == [True, None]

    assert cache.remember("author", Verdict.INDETERMINATE, now=day) is Verdict.SIBLING
    assert [cache.is_sibling("author", now=day + later) for later in (59, 60)] == [True, None]
