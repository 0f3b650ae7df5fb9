"""Measuring a run from inside: the metrics file, messages, diagnostics, trackers and profilers."""
