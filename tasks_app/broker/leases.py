"""The messages that a channel has taken and has yet to acknowledge.

Such a message stays in its table, hidden from other consumers by a lease. The consumers' thread takes and
settles messages, and the watcher's thread renews their leases.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from tasks_app.broker import store
from tasks_app.broker.access import Unavailable


class _Lease(NamedTuple):
    queue: str
    deliveries: int  # The message's count at this delivery. If it rises, another consumer has taken it.


class Leases:
    def __init__(self) -> None:
        self._by_id: dict[int, _Lease] = {}

    def __contains__(self, message_id: int) -> bool:
        return message_id in self._by_id

    @property
    def ids(self) -> list[int]:
        return [*self._by_id]

    @property
    def is_empty(self) -> bool:
        return not self._by_id

    def add(self, queue: str, taken: store.Taken) -> None:
        self._by_id[taken.id] = _Lease(queue, taken.deliveries)

    def acknowledge(self, message_id: int) -> None:
        self._by_id.pop(message_id, None)
        store.remove(message_id)

    def give_back(self, ids: Collection[int]) -> None:
        if queues_by_id := {each: lease.queue for each in ids if (lease := self._by_id.pop(each, None))}:
            with suppress(Unavailable):  # The messages then go back when their leases run out.
                store.give_back(queues_by_id)

    def renew(self) -> bool:
        """Return False if another consumer has taken any of the messages, which are then forgotten."""
        held = self._by_id.copy()
        counts = store.renew(held) if held else {}
        # While that statement runs, the consumers' thread may acknowledge a message or take it again. Its
        # count then differs from our copy although nothing is lost, and a false alarm would drop the
        # connection. So a message counts as lost only if its lease here is still the one that we copied.
        lost = [
            each
            for each, lease in held.items()
            if counts.get(each) != lease.deliveries and self._by_id.get(each) is lease
        ]
        for each in lost:
            self._by_id.pop(each, None)
        return not lost
