"""What the node has promised to whom: reservations, from their lease to their settling."""
