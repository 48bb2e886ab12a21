"""What operators can do, whether it applies, and the log of what they did."""
