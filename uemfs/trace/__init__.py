"""Reading the trace of a run, real or simulated, and writing it out for people and for tools."""
