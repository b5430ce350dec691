"""`dist-la submit` and `dist-la status`."""
