"""What joins members to each other, on the daemon's side: splices, and MPI's PMI."""
