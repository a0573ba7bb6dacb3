"""Members' processes, as the daemon sees them. It knows nothing of jobs or grants."""
