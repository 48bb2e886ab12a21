"""A project to upgrade. `settings` and `tasks` run on both versions, so they keep to the released docs."""
