"""Look into a set of images through an encoder: what is worth labelling, what is alike, and what is there twice."""
