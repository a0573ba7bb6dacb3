"""The tree as a FUSE file system. It reaches its server through 9P, like any other client."""
