"""Taking a value, such as a customer's address, out of everything that is over."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from django.db.models import Max, OuterRef, Q, QuerySet

from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.engine.tasks import checkpoints
from tasks_app.models import CanvasPart, JobRun, LoggedAction, TaskBatch, TaskRun, WorkflowRun
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import BATCH
from tasks_app.models.workflows import WORKFLOW
from tasks_app.observability import rollup
from tasks_app.retention import needs, removal
from tasks_app.retention.matching import Wanted
from tasks_app.retention.searching import Findings, Key, search
from tasks_app.retention.sources import (
    CANVASES,
    JOB_RUNS,
    TASKS,
    WORKFLOW_RUNS,
    Source,
    Treatment,
    all_sources,
)

ERASED = "(erased)"

Records = dict[str, list[Key]]  # Ids, by what they are the ids of, such as "tasks".


@dataclass
class Erasure:
    """What an erasure has done, or with `dry_run` would do."""

    erased: Records = field(default_factory=dict)
    live: Records = field(default_factory=dict)  # They hold the value, but are not over or are still needed.
    definitions: Records = field(default_factory=dict)  # They hold the value, and only an edit removes it.
    encrypted: Records = field(default_factory=dict)  # They could not be read, so they may hold it.
    partial: Records = field(default_factory=dict)  # They have it only inside a longer word.

    @property
    def untreated(self) -> int:
        return sum(map(_count, (self.live, self.definitions, self.encrypted, self.partial)))

    @property
    def is_complete(self) -> bool:
        return not self.untreated


def erase(text: str, *, partial: bool = False, dry_run: bool = False, by: object = "code") -> Erasure:
    """Remove the finished records that hold the text. `by` is the account or the name for the action log.

    A record that has it only inside a longer word may be somebody else's, so it goes only with `partial`.
    """
    wanted = Wanted(text, partial=partial)
    findings = {source: search(source, wanted) for source in all_sources()}
    rollup.roll_up()  # A record stays until the statistics have counted it, and no worker may be running.
    if dry_run:
        return _Eraser(findings, dry_run=True).treat()
    # The entry comes first, so that an erasure which is cut short is on record too.
    entry = LoggedAction.objects.create(
        account=str(by), kind="erasure", subject="A value", message="Began to erase it from the history."
    )
    erasure = _Eraser(findings, dry_run=False).treat()
    treated = _count(erasure.erased)
    entry.message = f"Erased it. Records treated: {treated:,}. Not treated: {erasure.untreated:,}."
    entry.save(update_fields=["message"])
    return erasure


class _Eraser:
    def __init__(self, findings: Mapping[Source, Findings], *, dry_run: bool) -> None:
        self._findings, self._dry_run = findings, dry_run
        self._erased, self._live = defaultdict[str, set[Any]](set), defaultdict[str, set[Any]](set)

    def treat(self) -> Erasure:
        # These come before the records, which would take their notifications along uncounted.
        for source, found in self._findings.items():
            if source.treatment in (Treatment.DELETE, Treatment.BLANK):
                self._treat_rows(source, found.holding)
        self._treat_records(self._holding(Treatment.RECORD))
        for label, keys in self._holding(Treatment.LIVE).items():
            self._live[label] |= keys
        unreadable, in_words = defaultdict[str, set[Any]](set), defaultdict[str, set[Any]](set)
        for source, found in self._findings.items():
            unreadable[source.label] |= found.unreadable - self._live[source.label]
            in_words[source.label] |= found.partial - self._live[source.label]
        return Erasure(
            _listed(self._erased),
            _listed(self._live, but=self._erased),
            _listed(self._holding(Treatment.DEFINITION)),
            _listed(unreadable, but=self._erased),
            _listed(in_words, but=self._erased),
        )

    def _holding(self, treatment: Treatment) -> defaultdict[str, set[Any]]:
        by_label = defaultdict[str, set[Any]](set)
        for source, found in self._findings.items():
            if source.treatment is treatment:
                by_label[source.label].update(found.holding)
        return by_label

    def _treat_rows(self, source: Source, holding: Mapping[Key, set[str]]) -> None:
        def treat(keys: Sequence[Any]) -> list[Any]:
            over = [*source.rows.filter(source.is_over, pk__in=keys).values_list("pk", flat=True)]
            if not self._dry_run and source.treatment is Treatment.DELETE:
                source.rows.filter(source.is_over, pk__in=over).only("pk").delete()
            elif not self._dry_run:
                _blank(source, {key: holding[key] for key in over})
            return over

        self._note(source.label, holding, removal.in_parts(treat, [*holding]))

    def _treat_records(self, records: defaultdict[str, set[int]]) -> None:
        tasks = self._sort_out_tasks(records)
        # A canvas goes before its parts. From then on the retry of a part that stays is refused if it would
        # need what is gone, as a chord needs the results of its members.
        free = needs.free_canvases(*needs.LIVE_TABLES)
        canvases = records[CANVASES]
        self._note(
            CANVASES, canvases, self._remove(canvases, free.all, partial(removal.delete_canvases, free))
        )

        no_failures = TaskRun.objects.none()
        delete = partial(removal.delete_tasks, kept_failures=no_failures)
        deleted = self._remove(tasks, partial(needs.free_tasks, no_failures), delete)
        self._note(TASKS, tasks.values(), [tasks[run_id] for run_id in deleted])

        for label, free_runs, empty in (
            (JOB_RUNS, needs.free_job_runs, removal.empty_job_runs),
            (WORKFLOW_RUNS, needs.free_workflow_runs, removal.empty_workflow_runs),
        ):
            emptied = self._remove(records[label], free_runs, partial(empty, steps=Q()))
            self._note(label, records[label], emptied)
        if not self._dry_run:
            self._blank_rest_of_runs()
            checkpoints.remove_unneeded()

    def _blank_rest_of_runs(self) -> None:
        """Emptying leaves the columns that tell a run's outcome, in which the value is rare but possible."""
        for source, found in self._findings.items():
            if source.treatment is Treatment.RECORD and (emptied := removal.EMPTY_RUN.get(source.model)):
                for key in self._erased[source.label].intersection(found.holding):
                    _blank(source, {key: found.holding[key].difference(emptied)})

    def _sort_out_tasks(self, records: defaultdict[str, set[int]]) -> dict[int, int]:
        """Return the tasks that stand alone, by the id of their last attempt. The others add their runs.

        A run that had lost only one of its steps could be resumed, and would then go by a wrong history.
        """
        alone: dict[int, int] = {}

        def sort_out(task_ids: Sequence[int]) -> list[int]:
            attempts = TaskRun.objects.filter(task_id__in=db.id_list(task_ids))
            last = TaskRun.objects.filter(
                pk__in=attempts.values("task_id").annotate(last=Max("pk")).values("last")
            )
            found = last.values_list("pk", "task_id")
            alone.update(found)
            in_map = TaskBatch.objects.filter(pk=OuterRef("owner_id")).values("workflow_run_id")
            for label, model, kind, owner in (
                (JOB_RUNS, JobRun, JOB, OuterRef("owner_id")),
                (WORKFLOW_RUNS, WorkflowRun, WORKFLOW, OuterRef("owner_id")),
                (WORKFLOW_RUNS, WorkflowRun, BATCH, OuterRef("mapped_by")),
            ):
                owned = last.filter(owner_kind=kind).annotate(mapped_by=in_map)
                owned = owned.annotate(run=QuerySet(model).filter(pk=owner).values("pk"))
                for run_id, owner_id in owned.values_list("pk", "run"):
                    if owner_id:
                        alone.pop(run_id, None)
                        records[label].add(owner_id)
            parts = CanvasPart.objects.filter(external_id__in=last.values("external_id"))
            records[CANVASES].update(parts.values_list("canvas", flat=True))
            return [*control.still_live({*task_ids})]

        self._live[TASKS].update(removal.in_parts(sort_out, [*records[TASKS]]))
        return alone

    def _remove(
        self,
        ids: Collection[int],
        free: Callable[[], QuerySet[Any]],
        remove: Callable[[Sequence[int]], list[int]],
    ) -> list[int]:
        if self._dry_run:
            return removal.among(free, sorted(ids))
        return [pk for part in removal.chunks(iter(sorted(ids))) for pk in remove(part)]

    def _note(self, label: str, found: Iterable[Key], erased: Collection[Key]) -> None:
        self._erased[label].update(erased)
        self._live[label].update(found)


def _blank(source: Source, columns_by_key: Mapping[Key, set[str]]) -> None:
    for name in source.columns:
        if keys := [key for key, columns in columns_by_key.items() if name in columns]:
            blank = source.blanks.get(name, None if source.model._meta.get_field(name).null else ERASED)
            QuerySet(source.model).filter(pk__in=keys).update(**{name: blank})


def _listed(records: Mapping[str, set[Any]], but: Mapping[str, set[Any]] = {}) -> Records:
    return {label: sorted(left) for label, keys in records.items() if (left := keys - but.get(label, set()))}


def _count(records: Records) -> int:
    return sum(map(len, records.values()))
