"""A model of a cluster of unlike nodes, on which the real policies place modelled jobs."""
