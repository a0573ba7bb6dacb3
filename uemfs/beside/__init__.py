"""`beside=`: a job that runs as a member of another does, on what that one has reserved."""
