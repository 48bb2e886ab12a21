"""Which accounts may see and do what."""
