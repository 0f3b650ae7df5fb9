"""What a checkpoint holds on the disk."""
