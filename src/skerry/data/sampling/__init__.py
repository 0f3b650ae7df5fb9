"""From shards to batches: the order, packing and the loader."""
