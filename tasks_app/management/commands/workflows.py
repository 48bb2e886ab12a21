from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from tasks_app.management.base import BelfryCommand
from tasks_app.workflows import deploys

IDS_SHOWN = 3


class Command(BelfryCommand):
    help = "Check, before a deploy, that this code can carry on the workflow runs that are under way."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        check = actions.add_parser("check", help="exit with status 1 if a live run needs a step that is gone")
        check.add_argument("--json", action="store_true", help="print one JSON object")

    def handle(self, *, json: bool, **_: Any) -> None:
        stranded = deploys.stranded()
        if json:
            self.write_json({"stranded": [{"reason": why, "runs": ids} for why, ids in stranded.items()]})
        elif not stranded:
            self.stdout.write("Every live workflow run can go on.")
        else:
            for why, ids in stranded.items():
                self.stdout.write(f"{why} Live runs: {len(ids):,}, such as {', '.join(ids[:IDS_SHOWN])}.")
        if stranded:
            raise CommandError("This code would strand workflow runs.")
