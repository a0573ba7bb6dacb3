"""Jobs at their home. `service.py` has the table of messages, and `job.py` one job."""
