"""Finding tasks, runs, schedules and limits, in the form in which people read them."""
