"""Running Slurm's programs, without the variables that would change what they are asked."""

from uemfs.registry.providers import programs

_KEPT = ("SLURM_CONF", "SLURM_JWT", "SLURM_SACK", "SLURM_HINT")
_DROPPED = (
    # They tell of a job that the registry itself runs in, or filter listings.
    *("SLURM_", "SRUN_", "SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_"),
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("ZE_AFFINITY_MASK", "GPU_DEVICE_ORDINAL"),
    # The provider reads these, and joins them with its own options.
    *("SBATCH_CLUSTERS", "SBATCH_GRES=", "SBATCH_GPUS", "SBATCH_MEM_PER_CPU"),
    # Defaults for the user's own scripts, which would break a daemon's.
    *("SBATCH_WAIT=", "SBATCH_ARRAY", "SBATCH_SIGNAL", "SBATCH_OVERCOMMIT", "SBATCH_EXPORT"),
    *("SBATCH_CPUS_PER_GPU", "SBATCH_MEM_PER_GPU", "SBATCH_TRES_PER_TASK"),
    *("SBATCH_INPUT", "SBATCH_ERROR"),
)


def run(*argv: str, data: bytes = b"", timeout_s: float = programs.TIMEOUT_S) -> str:
    return programs.run(argv, data, env=environment(), timeout_s=timeout_s)


def environment() -> dict[str, str]:
    return {
        key: value
        for key, value in programs.environment().items()
        if key.startswith(_KEPT) or not f"{key}=".startswith(_DROPPED)
    }
