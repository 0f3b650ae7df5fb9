"""The arithmetic of merging, on one rank's lanes. It knows nothing of how islands meet."""
