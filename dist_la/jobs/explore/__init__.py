"""Look into a set of images through an encoder."""
