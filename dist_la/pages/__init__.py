"""The HTML pages that commands write, with their thumbnails and their style."""
