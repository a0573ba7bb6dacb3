"""The kernel's side of FUSE, shared by the tree's mount and by export mounts."""
