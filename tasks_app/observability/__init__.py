"""What tasks do, for people to see: their logs, their numbers, and their errors and traces elsewhere."""
