"""Steps, and which of them each workflow has."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from asgiref.sync import async_to_sync
from msgspec.structs import replace

from tasks_app.api.context import current_task
from tasks_app.api.tasks import Task
from tasks_app.core import codec, registry
from tasks_app.core.options import OptionArguments, TaskOptions, checked_label
from tasks_app.engine.enqueue import NewTask
from tasks_app.engine.gate import keys
from tasks_app.exceptions import InvalidInput, NotFound, did_you_mean
from tasks_app.models import WorkflowRun
from tasks_app.workflows import messages
from tasks_app.workflows.flow import Flow
from tasks_app.workflows.messages import ROUTER, Message, Packet, ResultJson, TaskResult

StepFunction = Callable[[Flow], Any]


class Step:
    """A function that takes the flow, or the command of a `JobQueue` hook, with task options of its own."""

    def __init__(
        self, action: StepFunction | str, *, name: str | None = None, **options: Unpack[OptionArguments]
    ) -> None:
        self.options: dict[str, Any] = dict(options)
        if isinstance(action, Task):
            self.options = {**codec.decode(action.options.to_json()), **options}
            action = action.task_type.function
        if isinstance(action, str):
            if "queue" not in options:
                raise InvalidInput(f"The step {action!r} is a command, so it needs the queue of its hook.")
        else:
            _check_signature(action)
        name = name or (action if isinstance(action, str) else getattr(action, "__name__", None))
        if name in (None, "<lambda>"):
            raise InvalidInput(f"The step {action!r} has no name. Write Step(function, name=...).")
        self.name = checked_label("name of a step", name)
        self.action = action


def _check_signature(function: Any) -> None:
    try:
        inspect.signature(function).bind("flow")
    except (TypeError, ValueError):
        raise InvalidInput(f"A step is a function of one argument, the flow; {function!r} is not.") from None


class Plan:
    """The steps of one workflow."""

    def __init__(self, name: str, steps: Sequence[Step], shared: OptionArguments) -> None:
        self.name = checked_label("name of a workflow", name)
        self.steps = steps
        self.names = [step.name for step in steps]
        if not steps:
            raise InvalidInput(f"The workflow {name!r} needs at least one step.")
        if twice := [each for each in self.names if self.names.count(each) > 1]:
            raise InvalidInput(
                f"The workflow {name!r} has the step {twice[0]!r} twice. Tell them apart with Step(name=...)."
            )
        self._options = [TaskOptions().replace(**{**shared, **step.options}) for step in steps]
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

    @property
    def origins(self) -> list[tuple[str, str | None]]:
        """The same whether the file that declares it is imported or run as a script."""
        return [(step.name, getattr(step.action, "__qualname__", None)) for step in self.steps]

    def remaining(self, run: WorkflowRun) -> list[str]:
        """The steps after the last entry of the run's log, and any that a deploy has moved before it."""
        if not (log := run.meta.get("log")):
            return self.names
        last, owed = log[-1], run.steps_ahead or []
        if last in self.names:
            following = self.names[self.names.index(last) + 1 :]
        elif run.step in self.names and run.step not in log:  # Only a step that it had left behind is gone.
            following = self.names[self.names.index(run.step) :]
        else:
            raise NotFound(f"The workflow {self.name!r} has no step {last!r}, so nothing follows it.")
        if last in owed[1:]:
            owed = []  # A message to the router has moved the run on.
        done = log[: log.index(last) + 1]  # One that names an earlier step again turns the run back to there.
        return [name for name in self.names if name not in done and (name in following or name in owed)]

    def send(self, run: WorkflowRun, remaining: list[str]) -> NewTask:
        """Address the run's message to the first of the steps, and return the task that takes it there."""
        run.steps_ahead, index = remaining, self.names.index(remaining[0])
        step, options = self.steps[index], self._options[index]
        run.step = run.meta["worker"] = step.name
        command, task_type = step.name, self._type(step)
        if isinstance(step.action, str):
            command, task_type = step.action, messages.type_for(options.queue)
            options = options.replace(queue=messages.address_for(options.queue, run.message))
        else:
            run.queue = options.queue
        if run.queue not in self._worker_queues:
            run.queue = next(iter(self._worker_queues), ROUTER)
        run.message["data"] = {**messages.part(run.message, "data"), "command": command}
        packet = Packet(run.message, ROUTER, step.name, run.store)
        task = messages.task_for(task_type, packet, options, run.pk, index)
        if not options.has_keys:
            return task
        return replace(
            task, known_keys=keys.of_arguments(task_type, messages.options(run.message), task.options)
        )

    def register(self) -> None:
        if (earlier := plans.get(self.name)) and earlier.origins != self.origins:
            raise InvalidInput(f"There is a workflow {self.name!r} already, with other steps.")
        for step, options in zip(self.steps, self._options, strict=True):
            if not isinstance(step.action, str):
                registry.register(registry.TaskType(self._type(step), _as_task(step.action), options))
        plans[self.name] = self

    def _type(self, step: Step) -> str:
        return f"workflow.{self.name}.{step.name}"


plans: dict[str, Plan] = {}


def plan_of(workflow: Any) -> Plan:
    registry.discover()
    if plan := plans.get(str(workflow)):
        return plan
    raise NotFound(f"There is no workflow {workflow!r}.{did_you_mean(str(workflow), plans)}")


def _as_task(function: StepFunction) -> Callable[..., ResultJson]:
    call = async_to_sync(function) if inspect.iscoroutinefunction(function) else function

    def run_step(message: Message, step: str, **_: Any) -> ResultJson:
        flow, task = Flow(message), current_task()
        with messages.in_log_lines(flow.meta), messages.retrying_with_options(task):
            messages.respond(message, result=call(flow))
        messages.check_meta(message)
        messages.log_worker(message, step)
        return TaskResult(message, task.owner_id, reply_to=ROUTER, stopped=flow.stopped).as_json()

    return run_step
