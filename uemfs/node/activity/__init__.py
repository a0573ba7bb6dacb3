"""What the members on a node really do, and moving CPUs among them."""
