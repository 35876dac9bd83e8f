"""A limit on what turns may use in a day or a calendar month. Both change at midnight UTC."""

import calendar
import time
from dataclasses import dataclass

from gateway.nostr.ids import ChannelId, Pubkey

DAY_SECONDS = 86400
NO_COST = (
    "The agent reports no cost, so its budget in dollars limits nothing. "
    "Set BUZZ_GATEWAY_DAILY_TOKENS or BUZZ_GATEWAY_DAILY_TURNS."
)


@dataclass(frozen=True, slots=True)
class Budget:
    setting: str
    """Such as `daily_turns` or `person_daily_usd`."""
    limit: float
    channel: ChannelId | None = None
    """If it is a channel's own, which counts only the turns there."""
    person: Pubkey | None = None
    """If it counts only one person's part."""

    @property
    def unit(self) -> str:
        return self.setting.rpartition("_")[2]

    @property
    def period(self) -> str:
        """daily or monthly."""
        return self.setting.split("_")[-2]

    @property
    def is_for_each_person(self) -> bool:
        return self.setting.startswith("person_")

    @property
    def key(self) -> str:
        """A changed limit gives another key, so that it is warned of and lifted anew."""
        return f"{self.setting}:{self.limit!r}:{self.channel or ''}:{self.person or ''}"

    def days(self, now: float) -> range:
        return days_of(self.period, now)

    def ends(self, now: float) -> float:
        return self.days(now).stop * DAY_SECONDS

    def written(self, amount: float) -> str:
        return f"${amount:,.2f}" if self.unit == "usd" else f"{amount:,.0f} {self.unit}"


def day_of(now: float) -> int:
    """Counted from 1970."""
    return int(now // DAY_SECONDS)


def days_of(period: str, now: float) -> range:
    """Today, or for `monthly` all the days of this month."""
    if period != "monthly":
        return range(day_of(now), day_of(now) + 1)
    date = time.gmtime(now)
    first = day_of(now) - date.tm_mday + 1
    return range(first, first + calendar.monthrange(date.tm_year, date.tm_mon)[1])
