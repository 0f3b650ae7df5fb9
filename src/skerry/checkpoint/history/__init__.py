"""Which of a run's checkpoints count, and which may go."""
