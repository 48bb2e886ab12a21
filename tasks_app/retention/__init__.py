"""Purging history. `rules` says what has expired, `sweep` removes it, and `daily` makes jobs of that."""

from tasks_app.retention import daily as daily
from tasks_app.retention.rules import expired_logs, expired_messages, expired_versions
from tasks_app.retention.sweep import Expired

__all__ = ["Expired", "expired_logs", "expired_messages", "expired_versions"]
