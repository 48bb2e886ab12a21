"""A step kind of a user's own, and a task for generic agents to call."""

from dataclasses import dataclass, field

from tasks_app import current_task, jobs, task
from tasks_app.exceptions import InvalidInput
from tests.support import journal


@dataclass(frozen=True)
class Greet(jobs.Step, type="sample.greet"):
    whom: str = field(metadata={"help": "A name."})
    times: int = 1

    def __post_init__(self):
        super().__post_init__()
        if self.times < 1:
            raise InvalidInput("Greet at least once.")

    def run(self):
        current_task().output = f"Hello, {self.whom}!\n" * self.times


@task
def visit(pk, label=""):
    journal.note("visit", pk=pk, label=label)
