"""Shows a member its caller's files at their own paths, in a mount namespace of its own.

The mounts end with the namespace, and so with the member, however that ends.
This runs in a shepherd, so it imports as little as `uemfs.node.shepherd` does.
"""

TREE, ANCHOR = "tree", "anchor"  # in a job's scratch directory: its files; an empty directory
