"""Training one island. Read `loop.py` first."""
