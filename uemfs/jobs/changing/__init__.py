"""Changing a job after its submission: the verbs `set`, `stop`, `start` and `requeue`."""
