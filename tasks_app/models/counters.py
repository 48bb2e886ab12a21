"""How far a set of tasks has got. See `batches.counters`."""

from django.db import models


class CounterShare(models.Model):
    """One part of a counter, which is the sum of all the shares with its key."""

    key = models.TextField(db_index=True)
    members = models.BigIntegerField(db_default=0)
    succeeded = models.BigIntegerField(db_default=0)
    failed = models.BigIntegerField(db_default=0)
    cancelled = models.BigIntegerField(db_default=0)

    def __str__(self) -> str:
        return f"A share of {self.key}"


class ArmedCounter(models.Model):
    """A counter that ends as soon as none of its members is pending. Ending it deletes this row."""

    key = models.TextField(primary_key=True)

    def __str__(self) -> str:
        return self.key
