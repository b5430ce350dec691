"""The paper's job at the paper's size, with a tiny network. See `__main__.py`."""
