"""How islands agree: the log's records, and the protocol that writes them. It has no sockets, threads or tensors."""
