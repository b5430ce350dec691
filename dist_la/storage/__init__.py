"""What jobs write: files, tables, checkpoints, the run folder and its metrics."""
