"""Storing how attempts ended. Begin with `settle`.

In one transaction, `recording` replaces a task's row with its history row, and `notifying` tells the `owners`
that features have registered. `offering` contains their faults, and an ending that one cannot take yet is
kept in `pending_endings`. After the commit comes `announcing`. `history` says how much of a run is kept.
"""
