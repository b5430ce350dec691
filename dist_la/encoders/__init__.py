"""Load a network, run it over a source, and read stored features and runs."""
