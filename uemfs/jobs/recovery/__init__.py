"""Losing no job, and repeating none, when a home's state was lost or is an older copy."""
