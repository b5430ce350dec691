"""`dist-la classifier`: label a few images, get a classifier, test it, and add classes at any time."""
