"""The parts of `uem map`."""
