"""Accuracies of features, and the copies and folds that keep them honest."""
