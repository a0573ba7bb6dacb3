"""Tags, terms, resources and the job state machine: plain data, no I/O."""
