"""Who reads which image when, and the workers that fill the batches."""
