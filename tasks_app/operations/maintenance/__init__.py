"""Work on the whole installation: checking a deploy, changing keys and uninstalling."""
