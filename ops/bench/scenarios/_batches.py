"""What the scenario `batches` measures."""

from tasks_app import task
from tasks_app.workflows import Flow, Workflow

from ..ledger import work

member = task(type="bench.member")(work)


def fan_out(flow: Flow) -> None:
    flow.map(member, ({"number": number} for number in range(*flow.options["numbers"])))


def count_results(flow: Flow) -> int:
    return len(flow.result)


mapping = Workflow("mapping", [fan_out, count_results])
