from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from tasks_app import conf
from tasks_app.management.base import BelfryCommand
from tasks_app.models import Beat, Worker


class Command(BelfryCommand):
    help = "Fail unless a worker or a beat on this host has reported lately. For a container's health check."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("service", choices=["worker", "beat"])

    def handle(self, *, service: str, **_: Any) -> None:
        host = conf.host_name()
        if not (Worker if service == "worker" else Beat).objects.alive().filter(host=host).exists():
            raise CommandError(f"No {service} on {host} has reported lately.")
