"""`dist-la online`: learn classes from a stream, by Supervised Contrastive Replay (Mai et al., 2021)."""
