"""Limiting what a process spends on rings. This is only there for speed.

A busy caller would spend as long on its rings as on its tasks. So in each period, the rings for one name
may take only a twentieth of a process's time. The ring that reaches this budget is marked, which asks the
listeners to report the name again and again for a period. The process then rings no more until its own
period is over, and if it has stayed as busy, its next ring is marked at once.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

PERIOD_SECONDS = 0.25
BUDGET_SECONDS = PERIOD_SECONDS / 20
REPEAT_SECONDS = 0.004
MORE_MAY_FOLLOW = "+"
# Even a ring with no round trip of its own has a cost. And a few slow ones must not make workers poll.
LEAST_COST, MOST_COST = 0.0001, BUDGET_SECONDS / 5

Subject = tuple[str, str]  # A channel and a name.


@dataclass
class _Period:
    end: float = 0
    busy_before: set[Subject] = field(default_factory=set)
    # What the rings would have cost if all of them had been sent.
    costs: defaultdict[Subject, float] = field(default_factory=lambda: defaultdict(float))
    marked: set[Subject] = field(default_factory=set)

    def following(self, now: float) -> "_Period":
        costs = self.costs.copy() if now < self.end + PERIOD_SECONDS else {}
        return _Period(now + PERIOD_SECONDS, {each for each, cost in costs.items() if cost > BUDGET_SECONDS})


class Throttle:
    """Threads may race here without a lock, which a fork could inherit. The worst result is an extra ring."""

    def __init__(self) -> None:
        self._period = _Period()
        self.sending_seconds = 0.0  # How long it has lately taken to send a ring by itself.

    def words(self, channel: str, names: Iterable[str], seconds_each: float = 0) -> list[str]:
        """Return what to send for these names, which leaves out those that listeners will report anyway."""
        now, period = time.monotonic(), self._period
        if now >= period.end:
            self._period = period = period.following(now)
        words = []
        for name in names:
            subject = channel, name
            period.costs[subject] += min(max(seconds_each, LEAST_COST), MOST_COST)
            if subject in period.marked:
                continue
            if is_busy := period.costs[subject] > BUDGET_SECONDS or subject in period.busy_before:
                period.marked.add(subject)
            words.append(MORE_MAY_FOLLOW * is_busy + quote(name, safe=""))
        return words

    def note_sending(self, seconds: float) -> None:
        self.sending_seconds = (self.sending_seconds + seconds) / 2


def name_in(word: str) -> str:
    return unquote(word.removeprefix(MORE_MAY_FOLLOW))
