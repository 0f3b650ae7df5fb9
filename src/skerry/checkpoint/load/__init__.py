"""Choosing a checkpoint, checking it and reading it."""
