"""The inner optimizers, which work on each rank's plain shards, and their schedule."""
