"""Work on feature vectors: the cache, nearest rows, and k-means."""
