"""What the scenario `functions` measures."""

from tasks_app.workflows import FunctionFlow, workflow

from ..ledger import work


@workflow
def steps(flow: FunctionFlow, first: int, count: int) -> None:
    for index in range(count):
        flow.run(work, first + index)
