"""Starting, watching and restarting an island's ranks. Nothing here imports torch."""
