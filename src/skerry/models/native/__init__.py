"""The families that Skerry implements itself."""
