"""Read what jobs have stored: runs, classifiers and folders of features."""
