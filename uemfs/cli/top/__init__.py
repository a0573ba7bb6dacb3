"""`uem top`: what it reads from the tree, and how it shows that."""
