"""Steps that switch another job off or on."""

from dataclasses import dataclass, field
from typing import ClassVar

from tasks_app.core.options import checked_label
from tasks_app.jobs.defining import definitions, references
from tasks_app.jobs.steps.base import Step, StepFailed
from tasks_app.jobs.steps.context import current_run


@dataclass(frozen=True)
class _Switch(Step):
    activates: ClassVar[bool]

    job: str = field(metadata={"help": "The name of a job of the same tenant."})

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_label("job's name", self.job)

    def describe(self) -> str:
        return f"{type(self).__name__} {self.job}"

    def run(self) -> None:
        if (run := current_run()) is None:
            raise StepFailed(
                f"{type(self).__name__} works only as a step of a job, whose tenant it keeps to."
            )
        target = definitions.get(self.job, tenant=run.job.tenant_id)
        if target.tenant_id != run.job.tenant_id:
            raise StepFailed(f"The job {self.job} is a tenant's, and this is a system job.")
        definitions.update(target, is_active=self.activates, comment=f"Switched by the run {run}.")


@dataclass(frozen=True)
class Pause(_Switch, type=references.PAUSE):
    """Deactivate a job. A run of it that is under way goes on."""

    activates = False


@dataclass(frozen=True)
class Resume(_Switch, type=references.RESUME):
    """Activate a job, from its next slot on."""

    activates = True
