"""Belfry's benchmark. `ops.bench.scenarios` says how to add to it."""
