"""Replaying a log on equal processors, and searching for a discipline's best parameters."""
