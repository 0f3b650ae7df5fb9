"""What a run needs of a machine, worked out from its shapes, and the fastest settings with which it fits."""
