"""Watching a run from inside: metrics, messages, diagnostics and profilers."""

from skerry.observe.observer import Observer

__all__ = ["Observer"]
