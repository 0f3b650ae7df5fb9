"""Islands that dial each other, and learn from a coordinator who is alive."""
