"""The embedded broker: a kombu transport over a folder, for the processes of one machine.

It stands in for kombu's filesystem transport, which can lose messages, polls, and keeps filling
the queues of consumers that have died.
"""

from scheduler_project.broker.transport import Transport

__all__ = ["Transport"]
