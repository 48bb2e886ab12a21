"""The numbers and keys of task groups."""

# Repeat types.
NONE, HOURLY, DAILY, WEEKLY, MONTHLY, YEARLY = range(6)

# Days, to be combined with |.
SUNDAY, MONDAY, TUESDAY, WEDNESDAY, THURSDAY, FRIDAY, SATURDAY = (1 << bit for bit in range(7))

# Task types. OTHER stands for a step that was added in another way, and that a group can only keep or drop.
BBJ_PROGRAM, SCALL, PAUSE, RESUME, OTHER = "BBJ_PROGRAM", "SCALL", "PAUSE", "RESUME", "OTHER"
