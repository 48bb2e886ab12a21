"""How names are written in a ring, and how a burst of rings is kept small.

A ring is a line of words, each a percent-encoded name, so that it needs no quoting in SQL or in a pipe.
"""

import time
from collections import Counter
from collections.abc import Iterable
from urllib.parse import quote, unquote

# A caller that enqueues in a loop would spend as long on its rings as on its tasks. So a process rings only
# so often for one name in each period. Its last ring is marked, which asks the listeners to report the name
# once more when the period is over. That covers whatever the process commits in the meantime.
PERIOD_SECONDS = 0.01
MOST_IN_PERIOD = 5
MORE_MAY_FOLLOW = "+"


class Throttle:
    """Threads may race here without a lock, which a fork could inherit. The worst result is an extra ring."""

    def __init__(self) -> None:
        self._period: tuple[float, Counter[tuple[str, str]]] = (0.0, Counter())

    def words(self, channel: str, names: Iterable[str]) -> list[str]:
        """Return what to send for these names, which leaves out those that listeners will report anyway."""
        now = time.monotonic()
        end, counts = self._period
        if now >= end:
            self._period = _, counts = now + PERIOD_SECONDS, Counter()
        words = []
        for name in names:
            count = counts[channel, name] = counts[channel, name] + 1
            if count <= MOST_IN_PERIOD:
                words.append((MORE_MAY_FOLLOW if count == MOST_IN_PERIOD else "") + quote(name, safe=""))
        return words


def name_in(word: str) -> str:
    return unquote(word.removeprefix(MORE_MAY_FOLLOW))


def lines(words: Iterable[str], longest: int) -> list[str]:
    """Join words into as few lines as fit. Each word ends in a space, so that lines can run together."""
    joined: list[str] = []
    for word in words:
        if joined and len(joined[-1]) + len(word) < longest:
            joined[-1] += f"{word} "
        else:
            joined.append(f"{word} ")
    return joined
