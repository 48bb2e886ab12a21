"""The beat's side of jobs: which slots are due, and which of them become runs or are skipped."""
