"""A job's runs, from their start through each step to their end, and what users do to them."""
