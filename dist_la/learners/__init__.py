"""Classifiers that learn from a stream. Start at `learner`."""
