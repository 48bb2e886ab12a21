"""Values and rules that need no database: options, the registry of task types, JSON and masking."""
