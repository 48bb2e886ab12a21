"""The tasks of a group, each of which is a step of its job."""

import shlex
from dataclasses import dataclass, field, replace

from tasks_app import jobs
from tasks_app.core import registry
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import Arguments
from tasks_app.task_groups.constants import BBJ_PROGRAM, OTHER, PAUSE, RESUME, SCALL
from tasks_app.task_groups.properties import Properties

# The properties that each type of task takes, besides `timeout`.
TAKES = {
    BBJ_PROGRAM: ("program", "parameters", "config", "working_dir", "run_as"),
    SCALL: ("command", "working_dir", "run_as"),
    PAUSE: ("job",),
    RESUME: ("job",),
}


@dataclass(slots=True)
class GroupTask(Properties):
    """Made by `TaskGroup.new_task`."""

    type: str
    program: str = ""
    parameters: str | list[str] | Arguments = ""
    config: str = ""
    working_dir: str = ""
    run_as: str = ""
    run_as_password: str = field(default="", repr=False, compare=False)  # Neither stored nor needed.
    command: str = ""
    job: str = ""
    timeout: float | None = None
    _stored: jobs.Step | None = field(default=None, repr=False, compare=False)

    @staticmethod
    def of(step: jobs.Step) -> "GroupTask":
        match step:
            case jobs.Shell():
                task = GroupTask(SCALL, command=step.command, working_dir=step.cwd, run_as=step.run_as)
            case jobs.Command():
                task = GroupTask(
                    BBJ_PROGRAM, step.command, list(step.args) or "", step.config, step.cwd, step.run_as
                )
            case jobs.Call():
                task = GroupTask(BBJ_PROGRAM, step.task_type, dict(step.data) or "")
            case jobs.Pause() | jobs.Resume():
                task = GroupTask(PAUSE if isinstance(step, jobs.Pause) else RESUME, job=step.job)
            case _:
                task = GroupTask(OTHER)
        return replace(task, timeout=step.timeout, _stored=step)

    def to_step(self) -> jobs.Step:
        """A stored step keeps what a task has no property for, such as its queue or its environment."""
        stored = self._stored
        if stored and self == GroupTask.of(stored):
            return stored
        if self.type not in TAKES:
            raise InvalidInput(f"A task of type {self.type!r} cannot be written through a group.")
        for name in {name for names in TAKES.values() for name in names} - set(TAKES[self.type]):
            if getattr(self, name):
                raise InvalidInput(f"A task of type {self.type} takes no {name}.")
        step = self._program() if self.type == BBJ_PROGRAM else self._other(stored)
        options = dict(stored.options) if stored else {}
        if self.timeout is not None:
            options["timeout"] = self.timeout
        return step.using(**options)

    def _other(self, stored: jobs.Step | None) -> jobs.Step:
        if self.type != SCALL:
            return (jobs.Pause if self.type == PAUSE else jobs.Resume).from_data({"job": self.job})
        kept = stored.data if isinstance(stored, jobs.Shell) else {}
        return jobs.Shell.from_data(kept | {"command": self.command, **self._place()})

    def _program(self) -> jobs.Step:
        if not isinstance(self.program, str) or not self.program.strip():
            raise InvalidInput("A program task needs the type of a task or the name of a management command.")
        program, parameters = self.program.strip(), self.parameters
        registry.discover()
        if registry.lookup(program) or isinstance(parameters, dict):
            if self.config or self.working_dir or self.run_as:
                raise InvalidInput(
                    f"The task {program} runs inside a worker, so it takes no config, working_dir or run_as. "
                    "A management command does."
                )
            if parameters and not isinstance(parameters, dict):
                raise InvalidInput(f"The parameters of the task {program} are a dict of its arguments.")
            return jobs.Call(program, **(parameters if isinstance(parameters, dict) else {}))
        try:
            args = shlex.split(parameters) if isinstance(parameters, str) else parameters
        except ValueError as error:
            raise InvalidInput(f"The parameters of {program} cannot be read: {error}.") from None
        return jobs.Command.from_data(
            {"command": program, "args": args, "config": self.config, **self._place()}
        )

    def _place(self) -> dict[str, str]:
        return {"cwd": self.working_dir, "run_as": self.run_as}
