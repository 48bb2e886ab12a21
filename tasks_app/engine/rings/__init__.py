"""Rings: short broadcasts which tell whoever listens on a channel to look in the database.

A ring carries only names, such as those of queues, and nothing keeps it. Whoever listens also polls, so a
lost or doubled ring is harmless. On PostgreSQL it is a NOTIFY, and on SQLite a write to named pipes.
"""

from tasks_app.engine.rings.listener import Listener
from tasks_app.engine.rings.sending import Ring, ring, statements

__all__ = ["Listener", "Ring", "ring", "statements"]
