"""What tasks do, for people to see.

`logs` keeps their lines, `rollup` adds their history up into `numbers`, and `tracing` joins the project's
Sentry (`sentry`, `monitors`) and OpenTelemetry (`otel`) once it has set them up.
"""

from tasks_app.observability import logs, tracing


def prepare(*, name_tasks: bool) -> None:
    """Call it before each claim runs. It leaves nothing for the single task to pay."""
    logs.watch_handlers(name_tasks=name_tasks)
    tracing.join_sdks()
