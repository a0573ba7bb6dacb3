"""Placement policies, queue disciplines, the simulator and the tuner: no daemon, no network."""
