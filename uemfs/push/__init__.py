"""Pipelines over many nodes, as one job whose members are spliced to one another."""
