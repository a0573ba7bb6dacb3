"""What tests and benchmarks share. docs/internals/developing.md lists the parts."""
