"""What islands agree on, and how a turn is planned. Pure: no sockets, threads or tensors."""
