"""Networks with their preprocessing: load them, run them over images, and export them."""
