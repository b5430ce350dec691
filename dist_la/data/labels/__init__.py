"""Class names, and the lists that give images their labels."""
