import os
import secrets
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import BaseCommand, CommandError, call_command
from django.db import connections
from django.db.models import Q

from scheduler_project.up import preflight
from scheduler_project.up.services import USERNAME, Services
from scheduler_project.up.supervisor import Supervisor

FLOWER_PASSWORD_FILE = "flower-password"
PASSWORD_BYTES = 15

WELCOME = """
Belfry is running. Ctrl-C stops it.

  Admin   {services.url}/admin/
          {admin_login}
  Flower  {services.flower_url}/
          {flower_login}
  Data    {home}

Try it, in another terminal:
  {belfry} schedule_task tasks_app.hello --data '{{"name": "Ada"}}' --wait
  {belfry} schedule_task --shell "date" --cron "* * * * *" --name clock

To load your own tasks from mytasks.py in this folder, set this in both terminals and start again:
  export SCHEDULER_IMPORTS=mytasks

To reset the admin's password:
  {belfry} changepassword {username}
"""


class Command(BaseCommand):
    help = "Migrate, then run a worker, beat, the admin and Flower, for this machine only."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="the admin's port (default: 8000)")
        parser.add_argument("--flower-port", type=int, default=5555, help="Flower's port (default: 5555)")
        parser.add_argument("--concurrency", type=int, default=4, help="tasks run at once (default: 4)")

    def handle(self, *, port: int, flower_port: int, concurrency: int, verbosity: int, **_: Any) -> None:
        if concurrency < 1:
            raise CommandError(f"--concurrency must be at least 1, not {concurrency}.")
        services = Services(port, flower_port, concurrency, log_level="INFO" if verbosity > 1 else "WARNING")
        with preflight.only_instance(settings.HOME, services.url):
            preflight.check_ports(services)
            preflight.check_connections()
            self.say("Starting Belfry...")
            try:
                call_command("migrate", interactive=False, verbosity=max(verbosity - 1, 0))
            except KeyboardInterrupt:
                raise CommandError("Interrupted before anything had started.") from None
            self.serve(services)
        self.say("Stopped.")

    def serve(self, services: Services) -> None:
        flower_password = settings.HOME.secret(FLOWER_PASSWORD_FILE, PASSWORD_BYTES)
        with Supervisor(services.commands(), services.environment(flower_password)) as supervisor:
            if supervisor.wait_until(services.are_ready):
                self.welcome(services, flower_password)
                connections.close_all()
                supervisor.wait_for_stop()
            self.say("\nWaiting for running tasks to finish. Ctrl-C again kills them.")

    def welcome(self, services: Services, flower_password: str) -> None:
        # The account is made only now, so that a failed start cannot lose its password.
        if password := create_first_admin():
            admin_login = f"user {USERNAME}, password {password} (shown only this once)"
            flower_login = f"user {USERNAME}, password {flower_password}"
        else:
            admin_login = "log in with your account"
            flower_login = (
                f"user {USERNAME}, with the password in {settings.HOME.path / FLOWER_PASSWORD_FILE}"
            )
        self.say(
            WELCOME.format(
                services=services,
                admin_login=admin_login,
                flower_login=flower_login,
                home=settings.HOME.path,
                belfry=command_as_typed(),
                username=USERNAME,
            )
        )

    def say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()


def create_first_admin() -> str | None:
    """Return the new account's password, or None if there is an administrator already."""
    if User.objects.filter(Q(is_superuser=True) | Q(username=USERNAME)).exists():
        return None
    password = secrets.token_urlsafe(PASSWORD_BYTES)
    User.objects.create_superuser(USERNAME, password=password)
    return password


def command_as_typed() -> str:
    if launcher := os.environ.get("BELFRY_LAUNCHER"):  # Set by ops/run.
        return shlex.quote(launcher)
    script = Path(sys.argv[0])
    return shlex.join(["python", str(script)]) if script.suffix == ".py" else script.name
