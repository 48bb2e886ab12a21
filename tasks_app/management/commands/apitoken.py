from argparse import ArgumentParser
from datetime import datetime
from typing import Any

from django.contrib.auth import get_user_model
from django.core.management import CommandError

from tasks_app.core import accounts
from tasks_app.core.notation import time_with_zone
from tasks_app.core.options import checked_label
from tasks_app.engine.database import db
from tasks_app.exceptions import NotFound
from tasks_app.management.base import BelfryCommand
from tasks_app.models import ApiToken
from tasks_app.operations.acting import action_log, actions


class Command(BelfryCommand):
    help = "Create, list and revoke the tokens for the APIs, /healthz and /metrics."

    def add_arguments(self, parser: ArgumentParser) -> None:
        verbs = parser.add_subparsers(dest="action", required=True)
        create = verbs.add_parser("create", help="print a new token, which is shown only this once")
        create.add_argument("login", help="the account whose permissions it has")
        create.add_argument("--name", default="unnamed", help="what will use it")
        verbs.add_parser("list", help="list the tokens that are valid")
        verbs.add_parser("revoke", help="revoke a token").add_argument("id", type=int)

    def handle(self, *, action: str, **options: Any) -> None:
        if not accounts.exist():
            raise CommandError(accounts.NONE)
        if action == "create":
            self.create(options["login"], options["name"])
        elif action == "revoke":
            self.revoke(options["id"])
        else:
            self.show()

    def create(self, login: str, name: str) -> None:
        users = get_user_model()
        user = users._default_manager.filter(**{users.USERNAME_FIELD: checked_label("login", login)}).first()
        if user is None or not user.is_active:
            raise NotFound(f"There is no active account {login!r}.")
        token = ApiToken(user=user, name=name)
        with db.transaction():
            secret = token.issue()
            action_log.record(None, [token], f"Added. {action_log.whose(token)}")
        self.stdout.write(secret)

    def revoke(self, token_id: int) -> None:
        if not (tokens := list(ApiToken.objects.valid().filter(pk=token_id))):
            raise NotFound(f"There is no valid token {token_id}. `apitoken list` shows their ids.")
        actions.revoke_tokens.perform(None, tokens)
        self.stdout.write(f"Revoked token {token_id}.")

    def show(self) -> None:
        tokens = ApiToken.objects.valid().select_related("user").order_by("id")
        for token in tokens:
            owner = token.user.get_username()
            self.stdout.write(f"{token.pk}\t{token.hint}…\t{owner}\t{token.name}\t{_use(token.last_used_at)}")
        if not tokens:
            self.stdout.write("There are no valid tokens.")


def _use(moment: datetime | None) -> str:
    return f"last used {time_with_zone(moment)}" if moment else "never used"
