"""The index of nodes by their room and tags, which spares placing a look at every node."""
