"""Writing a checkpoint while training goes on."""
