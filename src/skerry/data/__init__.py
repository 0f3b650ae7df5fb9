"""From files to batches. Only `loader` imports torch, so that checks and `skerry prepare` start quickly."""
