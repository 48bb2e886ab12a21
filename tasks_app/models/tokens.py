"""API tokens. Only a digest is kept, so reading the database reveals none."""

import hashlib
import secrets
from datetime import timedelta
from typing import Any, Self

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models
from django.db.models.functions import Now

from tasks_app.core import accounts
from tasks_app.core.options import MAX_LABEL_LENGTH, checked_label
from tasks_app.exceptions import InvalidInput

PREFIX = "belfry_"  # Lets a secret scanner recognise a token.
HINT_LENGTH = len(PREFIX) + 4
# Noting every use would turn each read into a write.
USE_NOTED_EVERY = timedelta(minutes=5)


def _digest(secret: str) -> str:
    # A token is 256 random bits, so it needs neither a salt nor a slow hash.
    return hashlib.sha256(secret.encode()).hexdigest()


class ApiTokenQuerySet(models.QuerySet["ApiToken"]):
    def valid(self) -> Self:
        return self.filter(revoked_at=None)

    def revoke(self) -> int:
        return self.valid().update(revoked_at=Now())

    def owner_of(self, secret: str) -> Any:
        """Return the active user whose valid token this is, or None."""
        if not accounts.exist():
            return None
        token = self.valid().select_related("user").annotate(now=Now()).filter(digest=_digest(secret)).first()
        if token is None or not token.user.is_active:
            return None
        if token.last_used_at is None or token.last_used_at < token.now - USE_NOTED_EVERY:
            self.filter(pk=token.pk).update(last_used_at=Now())
        return token.user


class ApiToken(models.Model):
    """Stands in for its user's password at the HTTP APIs, but never in the admin."""

    if accounts.exist():
        user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="belfry_tokens")
    name = models.CharField(max_length=MAX_LABEL_LENGTH, help_text="What will use it.")
    hint = models.CharField("begins with", max_length=HINT_LENGTH, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = models.DateTimeField(db_default=Now(), editable=False)
    last_used_at = models.DateTimeField(null=True, editable=False)
    revoked_at = models.DateTimeField(null=True, editable=False)

    objects = ApiTokenQuerySet.as_manager()

    class Meta:
        verbose_name = "API token"
        permissions = [("read_control_api", "Can read the status of jobs through the control API")]

    def __str__(self) -> str:
        return self.name

    @property
    def state(self) -> str:
        return "revoked" if self.revoked_at else "valid" if self.user.is_active else "account inactive"

    def clean(self) -> None:
        try:
            checked_label("token's name", self.name or "unnamed")  # The field itself refuses an empty one.
        except InvalidInput as error:
            raise ValidationError({"name": str(error)}) from None

    def issue(self) -> str:
        """Save this new token, and return its secret, which can never be read again."""
        secret = PREFIX + secrets.token_urlsafe(32)
        self.name = checked_label("token's name", self.name)
        self.hint, self.digest = secret[:HINT_LENGTH], _digest(secret)
        self.save(force_insert=True)
        return secret


class IdempotencyKey(models.Model):
    """A request that has been carried out, and will not be again."""

    digest = models.CharField(primary_key=True, max_length=64, help_text="Of the account and its key.")
    request = models.CharField(max_length=64, help_text="A digest of what was asked.")
    made_id = models.BigIntegerField()
    created_at = models.DateTimeField(db_default=Now(), db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest
