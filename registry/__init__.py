"""The index of nodes, the hierarchy, placing and the queue."""
