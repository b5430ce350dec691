"""`dist-la train`: Local Aggregation and instance recognition."""
