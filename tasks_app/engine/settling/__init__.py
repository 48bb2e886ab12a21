"""Storing how attempts ended.

`settle` moves a task to the `history` and, in the same transaction, notifies its `owners`. An ending that an
owner cannot take yet is kept in `pending_endings` and delivered later.
"""
