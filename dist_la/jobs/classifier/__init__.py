"""`dist-la classifier`: label a few images, get a classifier, and add classes later without training."""
