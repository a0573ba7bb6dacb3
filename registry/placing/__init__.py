"""Choosing nodes for a job and reserving them, under the placement policy in force."""
