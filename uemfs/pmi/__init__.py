"""PMI, by which the ranks of an MPI job find each other."""
