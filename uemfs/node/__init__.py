"""One machine: its resources, and the processes that run on them."""
