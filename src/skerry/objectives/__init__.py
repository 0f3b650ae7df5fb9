"""What is asked of a network: the loss to train on, and samples."""
