"""The workflow and the view that the scenario `workflows` measures."""

from tasks_app.workflows import Flow, JobQueue, Step, Workflow

from ..ledger import work
from .workflows import STEPS


def _step(index: int) -> Step:
    def step(flow: Flow) -> None:
        work(flow.options["first"] + index)

    return Step(step, name=f"step{index}")


workflow = Workflow("bench", [_step(index) for index in range(STEPS)])

orders = JobQueue("orders")
orders.jobqueue_db = "orders"
orders.view("by_order", lambda document: document["message"]["data"]["options"]["order"])
