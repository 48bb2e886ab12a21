"""The rows of runs.

store         Reserving and saving documents, and their events.
locked_reads  Reading them for update, in plain SQL. That row lock lasts for one transaction.
locks         The lock by which a task or a program keeps a run to itself across transactions.
encrypted     The stored form of an encrypted run.
views         The indexes that `JobQueue.view` declares.
"""
