"""This release's number, apart from the package's `__init__` so that any module can import it."""

__version__ = "0.1.0"
