"""Saving, finding, checking, pruning and exporting checkpoints. docs/checkpoints.md has the format."""
