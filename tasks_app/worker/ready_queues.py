"""The queues that have work and wait for one of a worker's processes."""

from collections.abc import Iterable, Mapping

from tasks_app.worker.pipes import Pipe

# A queue's rank: the lowest is served first. Each process that has had no room for its tasks adds one.
FRESH, BACKLOG = 0, 1

Ranks = dict[str, int]


class ReadyQueues(Pipe):
    """Free processes sleep on this pipe. One takes all that is in it, keeps a queue, and puts the rest back.

    An entry may be lost, as with a process that dies. Upkeep polls the database, and adds it again.
    """

    def add(self, queues: Iterable[str]) -> None:
        """For queues that have just got work, which go before those with a backlog."""
        self.put(dict.fromkeys(queues, FRESH))

    def put(self, ranks: Mapping[str, int]) -> None:
        for queue, rank in ranks.items():  # One by one, since only a short write is never split.
            self.write(f"{rank} {queue}\0".encode())

    def take_all(self) -> Ranks:
        """Return each queue once, in the order in which they were added."""
        ranks: Ranks = {}
        for entry in dict.fromkeys(self.read().decode(errors="replace").split("\0")):
            rank, _, queue = entry.partition(" ")
            if rank.isdecimal():
                merge(ranks, queue, int(rank))
        return ranks


def merge(ranks: Ranks, queue: str, rank: int) -> None:
    """A ring does not move a backlog to the front, but it does make a refused queue worth another look."""
    known = ranks.setdefault(queue, rank)
    if known != rank:
        ranks[queue] = max(min(known, rank), BACKLOG)
