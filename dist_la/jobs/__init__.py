"""The jobs. Each has `check(settings)` and `run(settings, context)`, and none imports another."""
