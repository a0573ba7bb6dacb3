"""Grants: each job's share of this node's resources, from its reservation to its release."""
