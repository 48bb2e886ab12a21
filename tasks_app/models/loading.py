from collections.abc import Collection
from typing import Any, Self

from django.db import models
from django.db.models.base import ModelState


class LoadedInBulk(models.Model):
    """For rows that are read by the thousand. Loading one sends no `pre_init` or `post_init`."""

    class Meta:
        abstract = True

    @classmethod
    def from_db(
        cls, db: str | None, field_names: Collection[str], values: Collection[Any], *, fetch_mode: Any = None
    ) -> Self:
        """Django's own goes through `__init__`, which visits every field, even those that are deferred."""
        row = cls.__new__(cls)
        vars(row).update(zip(field_names, values, strict=True))
        row._state = ModelState()
        row._state.adding, row._state.db = False, db
        if fetch_mode is not None:  # Django gives one from 6.1 on.
            row._state.fetch_mode = fetch_mode
        return row
