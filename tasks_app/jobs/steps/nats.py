"""A step that sends one NATS message."""

import asyncio
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tasks_app import conf
from tasks_app.api.context import current_task
from tasks_app.core import codec
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import Step, StepFailed
from tasks_app.jobs.steps.context import current_run

if TYPE_CHECKING:
    from nats.aio.client import Client

URL: conf.Setting[list[str]] = conf.Setting("NATS_URL", list[str], [])
TIMEOUT = conf.Setting("SCHEDULER_NATS_TIMEOUT", conf.Seconds, 30.0)
TENANT_SUBJECTS = conf.Setting("SCHEDULER_NATS_TENANT_SUBJECTS", list[str], ["tenant.{tenant}.>"])

# The server drops a client whose protocol line is longer than 4 KiB.
LONGEST_SUBJECT = 1000


@dataclass(frozen=True)
class NatsPublish(Step, type="belfry.nats"):
    """Publish a message to the NATS server, and wait until the server has it."""

    subject: str = field(metadata={"help": "Such as reports.daily."})
    body: Any = field(
        default=None, metadata={"help": "Text goes as it is, anything else as JSON. Empty: the ids below."}
    )
    report_definition_id: str = field(
        default="", metadata={"help": "With this, the step waits for a reply and fails on an X-Error header."}
    )
    tenant_id: str = field(default="", metadata={"help": "Passed on to the receiver."})

    def __post_init__(self) -> None:
        super().__post_init__()
        words = self.subject.split(".")
        if " " in self.subject or not self.subject.isprintable() or {"", "*", ">"} & set(words):
            raise InvalidInput(
                f"{self.subject!r:.80} is not a subject: use words joined by dots, no space, no wildcard."
            )
        if len(self.subject) > LONGEST_SUBJECT:
            raise InvalidInput(f"A subject has at most {LONGEST_SUBJECT:,} characters.")

    def describe(self) -> str:
        return f"Publish to {self.subject}"

    def run(self) -> None:
        if not find_spec("nats"):
            raise StepFailed("A NATS step needs nats-py: pip install 'django-belfry[nats]'")
        from nats.errors import Error

        run = current_run()
        if run and run.job.tenant_id is not None:
            self._check_subject(run.job.tenant_id)
        if not URL.value:
            raise StepFailed("There is no NATS server to publish to. Set NATS_URL.")
        ids = {"report_definition_id": self.report_definition_id, "tenant_id": self.tenant_id}
        usual: codec.Object = {**ids, "job_instance_id": run.pk if run else None}
        if params := current_task().params:
            usual["params"] = params
        body = usual if self.body is None else self.body
        message = body if isinstance(body, str) else codec.encode(body, "body")
        # The client reports a refused connection or a forbidden subject only through its callback.
        reported: list[Exception] = []
        try:
            asyncio.run(self._send(message.encode(), reported))
        except (Error, OSError) as error:
            reported.append(error)
        if reported:
            cause = str(reported[0]) or f"no answer within {TIMEOUT.value:g} s"
            raise StepFailed(f"Publishing to {self.subject} failed: {cause}")

    def _check_subject(self, tenant_id: int) -> None:
        allowed = [pattern.replace("{tenant}", str(tenant_id)) for pattern in TENANT_SUBJECTS.value]
        if not any(_covers(pattern, self.subject) for pattern in allowed):
            raise StepFailed(
                f"This tenant may publish only to {', '.join(allowed)} (SCHEDULER_NATS_TENANT_SUBJECTS)."
            )

    async def _send(self, message: bytes, reported: list[Exception]) -> None:
        from nats.aio.client import Client

        async def note(error: Exception) -> None:
            reported.append(error)

        client = Client()
        async with asyncio.timeout(TIMEOUT.value):
            try:
                await client.connect(
                    URL.value[0] if len(URL.value) == 1 else URL.value,
                    error_cb=note,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                )
                reported.clear()  # Another server of the list has answered.
                await (self._request if self.report_definition_id else self._publish)(client, message)
            finally:
                await client.close()

    async def _request(self, client: "Client", message: bytes) -> None:
        reply = await client.request(self.subject, message, timeout=TIMEOUT.value)
        if "X-Error" in (headers := reply.headers or {}):
            raise StepFailed(f"The receiver of {self.subject} failed: {headers['X-Error']}")

    async def _publish(self, client: "Client", message: bytes) -> None:
        await client.publish(self.subject, message)
        # The first ping can overtake the message, so only the second one's answer confirms it.
        await client.flush()
        await client.flush()
        if not client.is_connected:
            raise ConnectionError("the server closed the connection")


def _covers(pattern: str, subject: str) -> bool:
    wildcards = {"*": "[^.]+", ">": ".+"}
    words = (wildcards.get(word) or re.escape(word) for word in pattern.split("."))
    return bool(re.fullmatch(r"\.".join(words), subject))
