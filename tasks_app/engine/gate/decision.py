"""What becomes of each task that a claim has read: it starts, it is parked, it ends, or it is left."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import TASKS
from tasks_app.engine.gate import fairness, rates, renewal, uniqueness
from tasks_app.engine.gate.rates import Buckets
from tasks_app.engine.gate.rules import LOCKS_PER_GROUP, DueTask, Entry, Kind, Rule, Rulebook
from tasks_app.engine.gate.unused_turns import UnusedTurns
from tasks_app.engine.gate.usage import Usage
from tasks_app.engine.tasks.permits import Permit

MAX_LOCKS = 128


class Capacity(Protocol):
    """What a claimer has room for. It serves one claim, and is offered the tasks that may start, in order."""

    rows_to_read: int  # How many rows at the head of the queue are worth reading.
    is_full: bool
    needs_mark: bool  # Whether what it has taken needs start marks.

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        """Make room for a task, or refuse it. `options` is JSON, and `size` is that of its arguments."""

    def starts_at_once(self, task_type: str, options: str) -> bool:
        """Whether such a task would get a runner, and not wait for the tasks before it in the claim."""


class Decision:
    """Made in the claim's transaction, which then sends `statements`. A lock by id has no queue."""

    def __init__(self, token: int, queue: str | None) -> None:
        self.chosen: list[int] = []
        self.permits: dict[int, Permit] = {}
        self.parked: dict[int, int] = {}  # The key that each waits for.
        self.ended: dict[int, int | None] = {}  # The run that absorbed each, or None if it has expired.
        self.contended: dict[int, int] = {}  # For each, a key that somebody else is counting.
        self.to_wake: Counter[int] = Counter()  # Keys that may have both room and parked tasks afterwards.
        self.in_sequence: list[int] = []  # Those of the chosen that take one place between them.
        self.token, self._queue = token, queue
        self._taken_whole: list[int] = []
        self._buckets = Buckets()
        self._absorbing = uniqueness.Absorbing()
        self._clocks = fairness.Clocks()
        self._turns = UnusedTurns()
        self._times_of_parked: dict[int, int] = {}
        self._moving_up: db.Statements = ()

    @property
    def handled(self) -> int:
        return len(self.chosen) + len(self.parked) + len(self.ended)

    def decide(self, rows: Sequence[db.Row], rulebook: Rulebook, capacity: Capacity) -> None:
        if all(rulebook[subject].is_free for subject in {row[1:3] for row in rows}):
            for row in rows:
                if capacity.take(*row[1:5]):
                    self.chosen.append(row[0])
                elif capacity.is_full:
                    break
            return
        entries = _with_present_limits([rulebook.entry(DueTask(*row)) for row in rows], rulebook)
        locks = dict.fromkeys(_lock(rule, key) for entry in entries for rule, key in entry.bound)
        needs_usage = locks or any(entry.terms.options.expires for entry in entries)
        # The first task that needs locks gets all of them, or it could never start.
        most = max(MAX_LOCKS, *(len(entry.bound) for entry in entries))
        self._usage = Usage.of(entries, [*locks][:most], self._queue) if needs_usage else Usage()
        for entry in entries:
            if not self._decide(entry, capacity) and capacity.is_full:
                break
        for key in self._taken_whole:  # Settling this claim will wake those.
            del self.to_wake[key]
        self._absorbing.absorb_long_lines()
        self._absorbing.take_headers()
        if self._queue:
            obstacles, self._times_of_parked = self._turns.park_ahead(rulebook)
            self.to_wake.update(dict.fromkeys(obstacles.difference(self._taken_whole), 0))
            self._moving_up = self._turns.statements()

    def _decide(self, entry: Entry, capacity: Capacity) -> bool:
        """Return False if it is the claimer that has no room."""
        task, terms, bound = entry
        usage, expires = self._usage, terms.options.expires
        for rule, key in bound:
            if _lock(rule, key) not in usage.locks:
                self.contended[task.id] = key
                return True
        if task.id in usage.ended_by or (expires and usage.now - (task.due or 0) > expires):
            self.ended[task.id] = usage.ended_by.get(task.id)
            unique_key = next((key for rule, key in bound if rule.kind is Kind.UNIQUE), None)
            self._turns.note(task, absorbed_on=unique_key if task.id in usage.ended_by else None)
            return True
        place = task.id if capacity.starts_at_once(task.type, task.options) else self.token
        if (full := self._obstacle(entry, place)) is not None:
            self.parked[task.id] = full
            self._turns.note(task, parked_on=full)
            self.to_wake[full] += 0
            if task.parked_on not in (None, full):  # The next in line may use its place.
                self.to_wake[task.parked_on or 0] += 1
        elif not (terms.options.unique and self._absorbing.needs_other_keys(entry, usage)):
            if not capacity.take(task.type, task.options, task.alone, task.size):
                return False
            self._start(entry, place)
        return True

    def _obstacle(self, entry: Entry, place: int) -> int | None:
        usage = self._usage
        if full := [each for each in entry.bound if usage.room(entry, *each, place) < 1]:
            # The smallest limit is most likely the narrowest, where the task stands in the way of fewest.
            rule, key = min(full, key=lambda each: (each[0].kind is not Kind.UNIQUE, each[0].size))
            if rule.kind is not Kind.RATE and (moment := usage.opens_at(entry, rule, key)):
                self._buckets.set_timer(key, moment)
            return key
        if entry.task.parked_on is None:  # A newcomer does not pass those that have been waiting.
            for rule, key in entry.bound:
                if key in usage.with_parked and rule.kind not in (Kind.ORDER, Kind.UNIQUE):
                    return key
        return None

    def _start(self, entry: Entry, place: int) -> None:
        task, usage, timed = entry.task, self._usage, []
        self.chosen.append(task.id)
        if entry.bound and place == self.token:
            self.in_sequence.append(task.id)
        for rule, key in entry.bound:
            if rule.kind is Kind.RATE or rule.kind is Kind.PACE:
                timed.append((rule, key))
                continue
            usage.places[key].add(place)
            if rule.size == 1:
                self._taken_whole.append(key)
            if rule.kind is Kind.UNIQUE:
                self._absorbing.add(task.id, key, usage.duplicates[key])
        if timed:
            self.permits[task.id] = self._permit(task.id, timed)
        if task.virtual_time and self._queue:
            self._clocks.add(self._queue, task)
            self._turns.note(task, has_started=True)

    def _permit(self, task_id: int, timed: list[tuple[Rule, int]]) -> Permit:
        usage = self._usage
        earliest = usage.next_start(timed[-1][1]) if timed[-1][0].kind is Kind.PACE else usage.now
        latest = earliest + rates.time_to_start(min([rule.seconds for rule, _ in timed]), usage.round_trip)
        counted = []
        for rule, key in timed:
            if rule.kind is Kind.RATE:
                usage.starts[key] += 1
                self._buckets.note_origin(key, rule.name, task_id)
                until, window = rates.bucket_end(latest, rule.seconds), rule.seconds
            else:
                usage.last_end[key] = next_start = earliest + rule.seconds
                until, window = rates.in_microseconds(next_start), 0
                self._buckets.set_timer(key, next_start - rates.PACE_LEAD_SECONDS)
            self._buckets[key, until] += 1
            counted.append((key, until, window))
        return Permit(earliest, latest, usage.clock_offset, counted)

    def statements(self) -> db.Statements:
        parking: db.Statements = ()
        if self.parked:
            changes = f"parked = true, limit_key = {db.dialect().number_for_id(self.parked)}"
            if times := self._times_of_parked:
                changes += f""", virtual_time = coalesce({db.dialect().number_for_id(times)}, virtual_time),
                               is_moved_up = is_moved_up AND limit_key IS NOT NULL"""
            parking = (f"UPDATE {TASKS} SET {changes} WHERE id {db.among(self.parked)}",)
        return (
            *parking,
            *self._moving_up,
            *self._absorbing.statements(),
            *self._buckets.statements(),
            *self._clocks.statements(),
        )


def _with_present_limits(entries: list[Entry], rulebook: Rulebook) -> list[Entry]:
    outdated = [(task, terms.options, terms.renewed) for task, terms, _ in entries if terms.renewed]
    if not outdated:
        return entries
    renewal.renew(outdated)
    return [rulebook.entry(entry.task) for entry in entries]


def _lock(rule: Rule, key: int) -> int:
    return rule.group + key % LOCKS_PER_GROUP
