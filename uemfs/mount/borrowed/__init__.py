"""An export on a node: the kernel's FUSE requests become 9P requests to the lender."""
