"""The program of a `boot` job: a QEMU machine. It runs as the job's user, and needs no daemon."""
