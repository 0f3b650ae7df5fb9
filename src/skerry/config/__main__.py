"""`python -m skerry.config` prints docs/config.md."""

from skerry.config.reference import markdown

print(markdown())
