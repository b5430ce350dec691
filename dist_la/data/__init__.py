"""From a data source to batches in which each image occurs once per epoch."""
