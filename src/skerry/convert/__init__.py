"""Run files of zeroband, and command lines of ezpz's `fsdp_tp`, as Skerry run files."""
