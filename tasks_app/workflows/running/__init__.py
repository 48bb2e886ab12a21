"""Moving a run on: when one of its tasks ends, when a message comes, and when somebody acts on it.

changes     The moves of a run: advance, wait and end. Saving it and enqueueing what follows is one write.
endings     In the transaction that settles a step's task, its result becomes the run's next move.
router      The tasks for what cannot be decided on the spot: a message from outside, a wait that is over.
control     Resuming and cancelling.
restarting  Starting another run in the place of one that can never resume.
reporting   Telling people, and whoever asked for the run, how it ended.
"""
