"""9P2000 and 9P2000.L: codec, server and clients. It knows nothing of jobs."""
