"""Processes, signals and files: what any job needs in order to run."""
