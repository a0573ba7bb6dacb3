"""Slurm's commands, as clients of the tree. Each has a module of its name, with a `main`."""

SLURM_COMMANDS = ("sbatch", "srun", "salloc", "squeue", "scancel", "sacct", "sinfo", "scontrol")
