"""What any daemon does to lead requests from a job's nodes to the export server."""
