import pytest
from structlog.testing import capture_logs

from gateway.outbox import reactions, signals, turn_metrics
from gateway.outbox.live_view import observer


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(reactions, "DEBOUNCE_SECONDS", 0.002)
    monkeypatch.setattr(reactions, "RETRY_SECONDS", 0.0001)
    monkeypatch.setattr(turn_metrics, "RETRY_SECONDS", 0.001)
    monkeypatch.setattr(signals, "TYPING_SECONDS", 0.02)
    monkeypatch.setattr(observer, "shares_of", lambda agent: signals.Shares(frames=6000, typing=0))


@pytest.fixture(autouse=True)
def logs():
    """Activity swallows its own faults, so a test has to look for them."""
    with capture_logs() as entries:
        yield entries
    assert [entry for entry in entries if entry["event"] == "activity_failed"] == []
