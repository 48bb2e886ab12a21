"""Sets of tasks that end together."""
