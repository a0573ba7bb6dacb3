"""The index of nodes, the hierarchy, reservations and the queue."""
