"""`@workflow`, and the tasks that run and undo its function."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any, Unpack, overload

from asgiref.sync import async_to_sync, sync_to_async

from tasks_app.api.context import current_task
from tasks_app.core import codec, registry
from tasks_app.core.annotated import AnnotatedTaskType
from tasks_app.core.names import module_name
from tasks_app.core.options import OptionArguments, TaskOptions
from tasks_app.core.step_runner import TimesItsSteps, step_runner
from tasks_app.engine.database import db
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Ended
from tasks_app.exceptions import InvalidInput, NotFound, Retry
from tasks_app.models import Worker, WorkflowRun
from tasks_app.workflows import messages, recorded, steps, undoing
from tasks_app.workflows.definition import Workflow
from tasks_app.workflows.functions import identity, waits
from tasks_app.workflows.functions.flow import STEP_OPTIONS, AsyncFunctionFlow, FunctionFlow
from tasks_app.workflows.functions.renames import Rehearsal
from tasks_app.workflows.functions.replay import Replay, Unwind
from tasks_app.workflows.messages import Message, ResultJson, TaskResult
from tasks_app.workflows.recorded import CODE
from tasks_app.workflows.steps import Plan, Step

STEP = "function"  # The one step of its runs.
ONLY_FOR_STEPS = frozenset({"timeout", "atomic", "on_crash"})


class FunctionPlan(Plan):
    def __init__(self, name: str, function: Callable[..., Any], options: OptionArguments) -> None:
        self.function = function
        self.code = identity.of_code(function)
        given: dict[str, Any] = dict(options)
        if given.get("unique"):
            raise InvalidInput(f"The workflow {name!r} cannot be unique. Start its runs with a key.")
        self.defaults = TaskOptions().replace(**{key: given[key] for key in given.keys() & STEP_OPTIONS})
        for_task: Any = {key: given[key] for key in given.keys() - ONLY_FOR_STEPS}
        declared = _without_flow(function)
        super().__init__(name, [Step(declared, name=STEP)], for_task)
        self.arguments: AnnotatedTaskType = AnnotatedTaskType(name, declared, TaskOptions())

    def first_message(self, options: codec.Object) -> Message:
        return super().first_message(codec.decode(self.arguments.encode(options)))

    def send(self, run: WorkflowRun, remaining: list[str]) -> NewTask:
        run.meta.setdefault(CODE, self.code)  # Here, since a message to the router may have begun the run.
        return super().send(run, remaining)

    def check_options(self, run: WorkflowRun) -> None:
        self.arguments.check_stored(messages.options(run.message))

    def check_records(self, run: WorkflowRun) -> None:
        records = recorded.load(run.pk, is_encrypted=messages.is_encrypted(run.message))
        rehearsal = Rehearsal(self.function, run.message, records, self.defaults)
        call = partial(self.call, messages.options(run.message))
        if complaint := rehearsal.find_rename(call, lambda whole: async_to_sync(whole)()):
            raise NotFound(f"In the workflow {self.name!r}: {complaint}")

    def call(self, options: codec.Object, flow: FunctionFlow | AsyncFunctionFlow) -> Any:
        # A copy, since every pass must begin with the options as they were given.
        options = codec.decode(codec.encode(options))
        args, kwargs = self.arguments.place_arguments(self.arguments.arguments_in(options))
        return self.function(flow, *args, **kwargs)

    def task_types(self) -> Iterator[registry.TaskType]:
        yield _FunctionType(self, self.type_of(STEP), self._options[0], undoes=False)
        yield _FunctionType(self, self.type_of(STEP) + undoing.SUFFIX, TaskOptions(), undoes=True)

    def check_steps(self) -> None:
        """Its one step takes the run's options, and not a flow."""


class _FunctionType(TimesItsSteps):
    def __init__(self, plan: FunctionPlan, name: str, options: TaskOptions, *, undoes: bool) -> None:
        self._plan, self._undoes = plan, undoes
        super().__init__(name, self._take_a_pass, options)

    @property
    def origin(self) -> str:
        return self._plan.arguments.origin

    def misfit(self, data: codec.Object, task: registry.StoredCall) -> str | None:
        return self._plan.arguments.misfit(messages.options(messages.part(data, "message")), task)

    def _take_a_pass(self, message: Message, **_: Any) -> ResultJson | Coroutine[Any, Any, ResultJson]:
        task, plan = current_task(), self._plan
        last_seen = message["meta"].get(CODE)
        _leave_to_code_last_seen(task, last_seen, plan.code)
        message["meta"][CODE] = plan.code
        if self._undoes:
            steps.wait_for_children(message["meta"])
        replay = Replay(task, message, plan.defaults, undoing=self._undoes)
        if last_seen != plan.code and not self._undoes:
            self._refuse_renamed_step(replay)
        flow, result = FunctionFlow(replay), None
        if inspect.iscoroutinefunction(plan.function):
            return self._take_an_async_pass(replay, AsyncFunctionFlow(flow))
        try:
            with self._catching(replay):
                self._begin(replay)
                result = self._plan.call(replay.document.options, flow)
        except Exception as error:
            return self._end(replay, None, error)
        return self._end(replay, result, None)

    async def _take_an_async_pass(self, replay: Replay, flow: AsyncFunctionFlow) -> ResultJson:
        result = None
        try:
            with self._catching(replay):
                await sync_to_async(self._begin)(replay)
                result = await self._plan.call(replay.document.options, flow)
        except Exception as error:
            return await sync_to_async(self._end)(replay, None, error)
        return await sync_to_async(self._end)(replay, result, None)

    @contextmanager
    def _catching(self, replay: Replay) -> Iterator[None]:
        with messages.in_log_lines(replay.document.meta), suppress(Unwind):
            yield

    def _begin(self, replay: Replay) -> None:
        if not self._undoes:
            waits.record_ended_wait(replay)

    def _refuse_renamed_step(self, replay: Replay) -> None:
        """It would repeat what is done. Until the grace is over, a worker with other code may yet come."""
        plan, document = self._plan, replay.document
        rehearsal = Rehearsal(plan.function, document.message, replay.records, plan.defaults)
        if complaint := rehearsal.find_rename(partial(plan.call, document.options), step_runner.get().call):
            raise Ended(outcomes.left_to_others(replay.task, complaint))

    def _end(self, replay: Replay, result: object, error: Exception | None) -> ResultJson:
        """Once it has begun to unwind, what the function returns or raises no longer counts."""
        document = replay.document
        if self._undoes and not replay.outcome:
            error = _undo_all(replay)
        if replay.outcome:
            raise Ended(replay.outcome)
        if error and not replay.is_unwinding:
            if isinstance(error, Retry):
                if error.data is not None:
                    raise Ended(outcomes.given_up(replay.task, "A workflow's Retry takes no data."))
            elif outcome := replay.outcome_of(error):
                raise Ended(outcome)
            raise error
        if self._undoes:
            return TaskResult(document.message, replay.task.owner_id).as_json()
        if not document.stopped:
            if replay.is_unwinding:  # The function has swallowed an order to stop.
                raise Ended(outcomes.not_started(replay.task))
            messages.respond(document.message, result=self._plan.arguments.stored_result(result))
            messages.log_worker(document.message, STEP)
        return steps.result_of(document)


def _undo_all(replay: Replay) -> Exception | None:
    """Replaying the function as far as its records go has shown the undos, and their arguments."""
    replay.is_unwinding = False
    try:
        with suppress(Unwind):
            if len(replay.undos) < replay.undos_owed:
                replay.fail("The function no longer comes to every step that has to be undone.")
            replay.document.meta["undone"] = [undo() for undo in reversed(replay.undos)]
    except Exception as error:
        return error
    return None


def _leave_to_code_last_seen(task: ClaimedTask, last_seen: str | None, own: str) -> None:
    """A worker cannot know whether its function is the newer one, so a run stays with one version."""
    if last_seen in (None, own) or outcomes.grace_is_over(task):
        return
    others = Worker.objects.alive().filter(is_stopping=False, workflow_code__contains=last_seen)
    if any(worker.serves(task.options.queue) for worker in db.retry_through_outages(lambda: list(others))):
        raise Ended(outcomes.left_to_others(task, "Another worker has the code that this run last saw."))


def _without_flow(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what stands for the function where its arguments and its result are checked and converted."""
    signature = inspect.signature(function)
    parameters = [*signature.parameters.values()]
    if not parameters or parameters[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise InvalidInput(
            f"The first parameter of a workflow is its flow, and {function.__name__} has none."
        )

    def declared(*args: Any, **kwargs: Any) -> None: ...

    update_wrapper(declared, function, updated=())
    vars(declared)["__signature__"] = signature.replace(parameters=parameters[1:])
    return declared


def code_of_all() -> str:
    """What a worker shows of itself, so that the others can leave it the runs which last saw its code."""
    registry.discover()
    return " ".join(plan.code for plan in steps.plans.values() if isinstance(plan, FunctionPlan))


@overload
def workflow(function: Callable[..., Any], /) -> Workflow: ...
@overload
def workflow(
    *, name: str | None = None, **options: Unpack[OptionArguments]
) -> Callable[[Callable[..., Any]], Workflow]: ...
def workflow(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **options: Any
) -> Any:
    """Make a workflow of a function. Its name is "module.function" unless `name` gives another."""

    def register(function: Callable[..., Any]) -> Workflow:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise InvalidInput(f"@workflow takes its options by keyword, as in @workflow(name={function!r}).")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"The workflow {function.__name__} must return its result, not yield it.")
        shared: Any = options
        plan = FunctionPlan(name or f"{module_name(function)}.{function.__name__}", function, shared)
        return Workflow.of_plan(plan)

    return register if function is None else register(function)
