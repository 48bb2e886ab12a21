"""How jobs are doing: their status, and the alerts, signals and pings that report it."""
