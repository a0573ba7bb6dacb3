"""Commands that study a workload, past or simulated."""
