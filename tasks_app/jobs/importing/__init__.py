"""Jobs that are written elsewhere: in JSON files, in crontabs and in the settings."""
