"""What the scenarios `workflows` and `documents` measure."""

from datetime import timedelta

from tasks_app.workflows import Flow, JobQueue, Step, Workflow

from ..ledger import work
from .succession import LONG
from .workflows import STEPS


def _step(index: int) -> Step:
    def step(flow: Flow) -> None:
        work(flow.options["first"] + index)

    return Step(step, name=f"step{index}")


workflow = Workflow("bench", [_step(index) for index in range(STEPS)])

orders = JobQueue("orders")
orders.jobqueue_db = "orders"
orders.view("by_order", lambda document: document["message"]["data"]["options"]["order"])


def ask_for_payment(flow: Flow) -> None:
    flow.wait_for("payment", deadline=timedelta(days=14))


checkout = Workflow("checkout", [ask_for_payment, _step(0)], queue="checkout")
shop = JobQueue("shop")

long_workflow = Workflow("long", [_step(index) for index in range(LONG)])
