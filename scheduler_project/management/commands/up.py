import os
import secrets
import shlex
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from celery.utils.nodenames import default_nodename, host_format
from django.conf import settings
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db.models import Q

from scheduler_project import environment
from scheduler_project.up import preflight
from scheduler_project.up.services import USERNAME, Services
from tasks_app.management.commands import up
from tasks_app.management.up import project

FLOWER_PASSWORD_FILE = "flower-password"
PASSWORD_BYTES = 15

WELCOME = """
Belfry is running. Ctrl-C stops it.

{pages}
  Data    {home}

Try it, in another terminal:
  {belfry} schedule_task tasks_app.hello --data '{{"name": "Ada"}}' --wait
  {belfry} schedule_task --shell "date" --cron "* * * * *" --name clock

To load your own tasks from mytasks.py in this folder, set this in both terminals and start again:
  export SCHEDULER_IMPORTS=mytasks
{last}"""
PAGES = """\
  Admin   {services.url}/admin/
          {admin_login}
  Flower  {services.flower_url}/
          {flower_login}"""
RESET = """
To reset the admin's password:
  {belfry} changepassword {username}
"""


class Command(up.Command):
    help = "Migrate, then run a worker, beat, the admin and Flower, for this machine only."

    def add_arguments(self, parser: ArgumentParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--port", type=int, default=8000, help="the admin's port (default: 8000)")
        parser.add_argument("--flower-port", type=int, default=5555, help="Flower's port (default: 5555)")

    def run(self, **options: Any) -> None:
        services, verbosity = Services(options["port"], options["flower_port"]), options["verbosity"]
        with preflight.only_instance(settings.HOME, services.url if settings.HAS_SERVER else None):
            if settings.HAS_SERVER:
                preflight.check_ports(services)
            project.check_database("DATABASE_URL")
            self.say("Starting Belfry...")
            try:
                call_command("migrate", interactive=False, verbosity=max(verbosity - 1, 0))
            except KeyboardInterrupt:
                raise CommandError("Interrupted before anything had started.") from None
            self.serve(services, options["hostname"] or services.worker_name)

    def serve(self, services: Services, worker_name: str) -> None:
        flower_password = settings.HOME.secret(FLOWER_PASSWORD_FILE, PASSWORD_BYTES)
        commands = self.worker_and_beat(worker_name, "--task-events") | services.commands()
        to_ping = None if self.warn_of_broker() else host_format(default_nodename(worker_name))
        with self.running(commands, services.environment(flower_password)) as supervisor:
            if supervisor.wait_until(lambda: services.are_ready(to_ping)):
                self.welcome(services, flower_password)
                self.stay(supervisor)

    def welcome(self, services: Services, flower_password: str) -> None:
        belfry = command_as_typed()
        if settings.HAS_SERVER:
            pages = describe_pages(services, flower_password)
            last = RESET.format(belfry=belfry, username=USERNAME)
        else:
            pages, last = f"  {environment.NO_SERVER}", ""
        self.say(WELCOME.format(pages=pages, home=settings.HOME.path, belfry=belfry, last=last))


def describe_pages(services: Services, flower_password: str) -> str:
    # The account is made only now, so that a failed start cannot lose its password.
    if password := create_first_admin():
        admin_login = f"user {USERNAME}, password {password} (shown only this once)"
        flower_login = f"user {USERNAME}, password {flower_password}"
    else:
        admin_login = "log in with your account"
        flower_login = f"user {USERNAME}, with the password in {settings.HOME.path / FLOWER_PASSWORD_FILE}"
    return PAGES.format(services=services, admin_login=admin_login, flower_login=flower_login)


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
