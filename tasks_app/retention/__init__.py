"""Removing history.

| Module | Its job |
|---|---|
| `rules`, `sweep`, `daily` | What has expired by the settings, deleting that, and the jobs which do it |
| `keep` | What has outlived its own `keep` or `keep_failed` |
| `erasing` | What holds a given value, which `searching` and `matching` find in the `sources` |
| `needs`, `removal` | Which young records may go, and taking them away with all that belongs to them |
"""

from tasks_app.retention import daily as daily
from tasks_app.retention.keep import PastKeep, past_keep
from tasks_app.retention.rules import expired_logs, expired_messages, expired_versions
from tasks_app.retention.sweep import Expired

__all__ = ["Expired", "PastKeep", "expired_logs", "expired_messages", "expired_versions", "past_keep"]
