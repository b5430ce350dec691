"""`dist-la suggest`: choose images to label."""
