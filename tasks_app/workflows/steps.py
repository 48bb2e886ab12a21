"""Steps, and which of them each workflow has."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Unpack

from msgspec.structs import replace

from tasks_app.api import context
from tasks_app.api.context import current_task
from tasks_app.api.tasks import Task
from tasks_app.batches import waiting
from tasks_app.core import codec, registry
from tasks_app.core.keeping import KEEP_OPTIONS
from tasks_app.core.options import KEY_OPTIONS, OptionArguments, TaskOptions, checked_label
from tasks_app.core.step_runner import RunsSteps, step_runner
from tasks_app.engine.database import db
from tasks_app.engine.tasks import keys
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import InvalidInput, NotFound, WrongState, did_you_mean
from tasks_app.models import TaskBatch, WorkflowRun
from tasks_app.workflows import messages, undoing
from tasks_app.workflows.flow import Flow
from tasks_app.workflows.messages import ROUTER, Message, Meta, Packet, ResultJson, TaskResult

StepFunction = Callable[[Flow], Any]

NOT_FOR_UNDO = KEY_OPTIONS | {"expires"}
PAUSE_FOR_BATCH_SECONDS = 1

logger = logging.getLogger("belfry")


class Step:
    """A function, or the command of a `JobQueue` hook, with task options of its own.

    `undo` is called if the run fails or is cancelled after this step. `renamed_from` gives its earlier names.
    """

    def __init__(
        self,
        action: StepFunction | str,
        *,
        name: str | None = None,
        undo: "StepFunction | Step | None" = None,
        renamed_from: str | Sequence[str] = (),
        **options: Unpack[OptionArguments],
    ) -> None:
        self.options: dict[str, Any] = dict(options)
        self.own_options = self.options.keys()  # Without those of a task that is given as the action.
        if isinstance(action, Task):
            self.options = {**codec.decode(action.options.to_json()), **options}
            action = action.task_type.function
        if isinstance(action, str):
            if "queue" not in options:
                raise InvalidInput(f"The step {action!r} is a command, so it needs the queue of its hook.")
        elif not callable(action):
            raise InvalidInput(f"A step is a function, and {action!r} is not.")
        name = name or (action if isinstance(action, str) else getattr(action, "__name__", None))
        if name in (None, "<lambda>"):
            raise InvalidInput(f"The step {action!r} has no name. Write Step(function, name=...).")
        self.name = checked_label("name of a step", name)
        self.action = action
        earlier = renamed_from if isinstance(renamed_from, list | tuple) else [renamed_from]
        self.earlier_names = [checked_label("earlier name of a step", each) for each in earlier]
        self.undo: Step | None = undo if isinstance(undo, Step | None) else Step(undo, name="undo")
        if self.undo and (isinstance(self.undo.action, str) or self.undo.options.get("unique")):
            raise InvalidInput(f"The undo of the step {name!r} must be a function, and cannot be unique.")


def _check_signature(function: Any) -> None:
    try:
        inspect.signature(function).bind("flow")
    except (TypeError, ValueError):
        raise InvalidInput(f"A step is a function of one argument, the flow; {function!r} is not.") from None


def _any_options(**options: Any) -> None:
    """A list of steps starts with whatever options it is given."""


class Plan:
    """The steps of one workflow."""

    arguments = registry.TaskType("workflow", _any_options, TaskOptions())  # Checks and converts the options.

    def __init__(self, name: str, steps: Sequence[Step], shared: OptionArguments) -> None:
        self.name = checked_label("name of a workflow", name)
        self.steps = steps
        self.names = [step.name for step in steps]
        if not steps:
            raise InvalidInput(f"The workflow {name!r} needs at least one step.")
        self.check_steps()
        self._renamed = {earlier: step.name for step in steps for earlier in step.earlier_names}
        all_names = [*self.names, *(earlier for step in steps for earlier in step.earlier_names)]
        if twice := [each for each in all_names if all_names.count(each) > 1]:
            raise InvalidInput(
                f"The workflow {name!r} has the step {twice[0]!r} twice. Tell them apart with Step(name=...)."
            )
        self._options = [TaskOptions().replace(**{**shared, **step.options}) for step in steps]
        # All steps share one document, so one that is encrypted decides for the workflow.
        undos = [step.undo.options for step in steps if step.undo]
        is_asked_for = any(options.get("encrypt") for options in (shared, *undos))
        self._encrypt = is_asked_for or any(each.encrypt for each in self._options) or shared.get("encrypt")
        if self.is_encrypted:
            self._refuse_hooks()
        of_runs = TaskOptions().replace(**shared)
        self.keep = {name: seconds for name in KEEP_OPTIONS if (seconds := getattr(of_runs, name))}
        most = max(options.attempts for options in self._options)
        TaskOptions().replace(**{**shared, "attempts": most}).check_retries(shared, f"The workflow {name!r}")
        for step, options in zip(steps, self._options, strict=True):
            options.check_keys(None, f"The step {step.name!r}")
            options.check_retries(step.options, f"The step {step.name!r}")
            if options.unique and isinstance(step.action, str):
                raise InvalidInput(f"The step {step.name!r} is a message to a hook, so it cannot be unique.")
        # A hook's queue may be served by `JobQueue.start` alone, which takes nothing but messages.
        self._worker_queues = [
            options.queue
            for step, options in zip(steps, self._options, strict=True)
            if not isinstance(step.action, str)
        ]
        self._undo_options = {
            step.name: self._options_for_undo(step, step.undo, shared) for step in steps if step.undo
        }

    def check_steps(self) -> None:
        for step in (*self.steps, *(step.undo for step in self.steps if step.undo)):
            if not isinstance(step.action, str):
                _check_signature(step.action)

    @property
    def is_encrypted(self) -> bool:
        return bool(self._encrypt)

    def note_encryption(self, message: Message, chosen: bool | None = None) -> None:
        """Mark the first message of a run that is encrypted: as chosen, as declared, or as its caller is."""
        if self.is_encrypted or context.is_encrypted(self._encrypt if chosen is None else chosen):
            self._refuse_hooks()
            message["meta"][messages.ENCRYPTED] = True

    def _refuse_hooks(self) -> None:
        if command := next((step for step in self.steps if isinstance(step.action, str)), None):
            raise InvalidInput(
                f"The workflow {self.name!r} cannot be encrypted, because its step {command.name!r} is a "
                "message to a hook."
            )

    def check_options(self, run: WorkflowRun) -> None:
        """Raise InvalidInput if this code cannot take the options that the run was started with."""

    def check_records(self, run: WorkflowRun) -> None:
        """Raise NotFound if this code would repeat a step that the run has recorded under another name."""

    def first_message(self, options: codec.Object) -> Message:
        return {"meta": {"workflow": self.name}, "data": {"command": self.name, "options": options}}

    @property
    def first_queue(self) -> str:
        return next(iter(self._worker_queues), ROUTER)

    def _options_for_undo(self, step: Step, undo: Step, shared: OptionArguments) -> TaskOptions:
        """It runs as its step does, but it never expires and is held back only by limits of its own."""
        given = {**shared, **({} if isinstance(step.action, str) else step.options)}
        inherited = {name: value for name, value in given.items() if name not in NOT_FOR_UNDO}
        options = TaskOptions().replace(**inherited | undo.options)
        options.check_keys(None, subject := f"The undo of the step {step.name!r}")
        options.check_retries(undo.options, subject)
        return options.as_declared()

    @property
    def origins(self) -> list[tuple[str, str | None]]:
        """The same whether the file that declares it is imported or run as a script."""
        return [(step.name, getattr(step.action, "__qualname__", None)) for step in self.steps]

    def present_name(self, step: str) -> str:
        return self._renamed.get(str(step), step)

    def finished(self, run: WorkflowRun) -> list[str]:
        return [*map(self.present_name, run.meta.get("log") or ())]

    def lacks(self, step: str) -> NotFound:
        hint = f"If it was renamed, give the step renamed_from={step!r}."
        return NotFound(f"The workflow {self.name!r} has no step {step!r}, so nothing follows it. {hint}")

    def unknown_ahead(self, run: WorkflowRun) -> list[str]:
        """The steps that the run has yet to take, by other code than this, which may be newer or older."""
        log = self.finished(run)
        return [name for name in self._ahead(run) if name not in self.names and name not in log]

    def remaining(self, run: WorkflowRun) -> list[str]:
        """The steps after the last entry of the run's log, and any that a deploy has moved before it."""
        if not (log := self.finished(run)):
            return self.names
        last, owed = log[-1], self._ahead(run)
        if last in self.names:
            following = self.names[self.names.index(last) + 1 :]
        elif (step := self.present_name(run.step)) in self.names and step not in log:
            following = self.names[self.names.index(step) :]  # Only a step that it had left behind is gone.
        else:
            raise self.lacks(last)
        if last in owed[1:]:
            owed = []  # A message to the router has moved the run on.
        done = log[: log.index(last) + 1]  # One that names an earlier step again turns the run back to there.
        return [name for name in self.names if name not in done and (name in following or name in owed)]

    def _ahead(self, run: WorkflowRun) -> list[str]:
        return [*map(self.present_name, run.steps_ahead or ())]

    def send(self, run: WorkflowRun, remaining: list[str]) -> NewTask:
        """Address the run's message to the first of the steps, and return the task that takes it there."""
        run.meta.update(self.keep)  # Whoever ends the run, as by a cancel, may not have this code.
        run.steps_ahead, index = remaining, self.names.index(remaining[0])
        step, options = self.steps[index], self._options[index]
        run.step = run.meta["worker"] = step.name
        if self.is_encrypted:  # The run may be older than the option, or have begun as a message.
            run.meta[messages.ENCRYPTED] = True
        command, task_type = step.name, self.type_of(step.name)
        if isinstance(step.action, str):
            command, task_type = step.action, messages.type_for(options.queue)
            options = options.replace(queue=messages.address_for(options.queue, run.message))
        else:
            run.queue, options = options.queue, options.as_declared()
        if run.queue not in self._worker_queues:
            run.queue = self.first_queue
        run.message["data"] = {**messages.part(run.message, "data"), "command": command}
        packet = Packet(run.message, ROUTER, step.name, run.store)
        if undo_options := self._undo_options.get(step.name):
            undo_type = self.type_of(step.name) + undoing.SUFFIX
            undoing.note(run, step.name, _task_for(run, undo_type, Packet(), undo_options, index))
        return _task_for(run, task_type, packet, options, index)

    def register(self) -> None:
        if (earlier := plans.get(self.name)) and earlier.origins != self.origins:
            raise InvalidInput(f"There is a workflow {self.name!r} already, with other steps.")
        for task_type in self.task_types():
            registry.register(task_type)
        plans[self.name] = self

    def task_types(self) -> Iterator[registry.TaskType]:
        for step, options in zip(self.steps, self._options, strict=True):
            # A task that was stored before a rename has the earlier type.
            for task_type in map(self.type_of, [step.name, *step.earlier_names]):
                if not isinstance(step.action, str):
                    yield RunsSteps(task_type, _as_task(step.action), options)
                if step.undo and not isinstance(step.undo.action, str):
                    undo = _as_undo(step.undo.action), self._undo_options[step.name]
                    yield RunsSteps(task_type + undoing.SUFFIX, *undo)

    def type_of(self, step: str) -> str:
        return f"workflow.{self.name}.{step}"


plans: dict[str, Plan] = {}


def plan_of(workflow: Any) -> Plan:
    registry.discover()
    if plan := plans.get(str(workflow)):
        return plan
    raise NotFound(f"There is no workflow {workflow!r}.{did_you_mean(str(workflow), plans)}")


def skip(run: WorkflowRun, gone: list[str]) -> None:
    logger.warning("%s goes on without the steps %s, which no worker has any more.", run, gone)
    run.meta["skipped"] = [*run.meta.get("skipped", ()), *gone]
    run.steps_ahead = [name for name in run.steps_ahead if name not in gone]


def wake_type(workflow: str) -> str:
    return f"workflow.{workflow}{messages.WAKE_SUFFIX}" if workflow in plans else messages.WAKE


def _task_for(run: WorkflowRun, task_type: str, packet: Packet, options: TaskOptions, index: int) -> NewTask:
    task = messages.with_slot(messages.task_for(task_type, packet, options, run.pk, index), run.meta)
    if not options.has_keys:
        return task
    return replace(task, known_keys=keys.of_arguments(task_type, messages.options(run.message), task.options))


def _as_task(function: StepFunction) -> Callable[..., ResultJson]:
    def run_step(message: Message, step: str, **_: Any) -> ResultJson:
        flow = Flow(message)
        messages.respond(message, result=_call(function, flow))
        flow.finish()
        messages.check_meta(message)
        messages.log_worker(message, step)
        return result_of(flow)

    return run_step


def result_of(flow: Flow) -> ResultJson:
    run_id = current_task().owner_id
    return TaskResult(flow.message, run_id, reply_to=ROUTER, stopped=flow.stopped, map=flow.mapped).as_json()


def wait_for_children(meta: Meta) -> None:
    """Put an undo off while the last calls of a map are still being stopped."""
    batch_id = meta.get("wait_batch")
    if batch_id and db.retry_through_outages(TaskBatch.objects.filter(pk=batch_id, finished_at=None).exists):
        waiting.look_again(PAUSE_FOR_BATCH_SECONDS)


def _as_undo(function: StepFunction) -> Callable[..., ResultJson]:
    def undo_step(message: Message, step: str, **_: Any) -> ResultJson:
        flow, task = Flow(message), current_task()
        wait_for_children(flow.meta)
        messages.respond(
            message, result=db.retry_through_outages(lambda: undoing.result_of(task.owner_id or 0, step))
        )
        _call(function, flow)
        if flow.stopped or task.awaited_batch:
            raise WrongState("An undo cannot sleep, map or wait.")
        return TaskResult(message, task.owner_id).as_json()

    return undo_step


def _call(function: StepFunction, flow: Flow) -> Any:
    with messages.in_log_lines(flow.meta), messages.retrying_with_options(current_task()):
        return step_runner.get().call(partial(function, flow))
