"""An export mount on a node: FUSE requests become 9P requests to the export server."""
