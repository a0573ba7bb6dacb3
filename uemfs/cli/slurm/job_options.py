"""The options of sbatch, srun and salloc, and what becomes of each."""

from uemfs.cli.slurm.parsing import Given, OptionTable

_READ = """
    b,begin= D,chdir= comment= C,constraint= c,cpus-per-task= cpus-per-gpu= d,dependency=
    x,exclude= exclusive? G,gpus= gpus-per-node= gpus-per-task= gres= J,job-name= mem= mem-per-cpu=
    mem-per-gpu= mincpus= nice? w,nodelist= N,nodes= n,ntasks= ntasks-per-node= p,partition= prefer=
    Q,quiet signal= t,time=
"""
_QUIET = "v,verbose use-min-nodes"
_NOTED = """
    A,account= acctg-freq= contiguous cores-per-socket= cpu-freq= delay-boot= gpu-freq= gres-flags=
    hint= mail-type= mail-user= mcs-label= mem-bind= network= k,no-kill? ntasks-per-core=
    s,oversubscribe power= profile= q,qos= sockets-per-node= spread-job switches= threads-per-core=
    time-min= tmp= wckey=
"""
_REFUSED = """
    bb= bbf= cluster-constraint= M,clusters= container= S,core-spec= deadline= B,extra-node-info=
    gid= gpus-per-socket= L,licenses= F,nodefile= ntasks-per-gpu= ntasks-per-socket= O,overcommit
    priority= reboot reservation= thread-spec= uid=
"""
_CHECKED = "m,distribution= gpu-bind="  # only some of their values can be honoured
_STREAMS = "e,error= export= i,input= open-mode= o,output="

SBATCH = OptionTable(
    "sbatch [OPTION...] [SCRIPT [ARG...]]",
    f"""{_READ} {_CHECKED} {_STREAMS} a,array= H,hold no-requeue parsable requeue test-only W,wait
    wrap= h,help""",
    quiet=f"{_QUIET} ignore-pbs wait-all-nodes=",
    noted=f"{_NOTED} get-user-env? kill-on-invalid-dep= propagate?",
    refused=f"{_REFUSED} batch= export-file=",
)
SRUN = OptionTable(
    "srun [OPTION...] COMMAND [ARG...]",
    f"""{_READ} {_CHECKED} {_STREAMS} exact I,immediate? jobid= K,kill-on-bad-exit? l,label mpi=
    overlap pty r,relative= h,help""",
    quiet=f"{_QUIET} X,disable-status quit-on-interrupt u,unbuffered whole",
    noted=f"""{_NOTED} accel-bind= cpu-bind= msg-timeout= propagate? slurmd-debug= T,threads=
    W,wait=""",
    refused=f"""{_REFUSED} bcast? bcast-exclude= compress? epilog= het-group= H,hold multi-prog
    Z,no-allocate E,preserve-env prolog= resv-ports? send-libs? task-epilog= task-prolog= test-only
    x11?""",
)
SALLOC = OptionTable(
    "salloc [OPTION...] [COMMAND [ARG...]]",
    f"{_READ} {_CHECKED} I,immediate? no-shell h,help",
    quiet=f"{_QUIET} no-bell wait-all-nodes=",
    noted=f"{_NOTED} bell get-user-env? K,kill-command?",
    refused=f"{_REFUSED} H,hold x11?",
)

# After `SBATCH_` or `SALLOC_`, the variables that give an option.
_VARIABLES = {
    "ACCOUNT": "account",
    "CLUSTERS": "clusters",
    "CONSTRAINT": "constraint",
    "CONTAINER": "container",
    "CPUS_PER_GPU": "cpus-per-gpu",
    "EXCLUSIVE": "exclusive",
    "GPUS": "gpus",
    "GPUS_PER_NODE": "gpus-per-node",
    "GPUS_PER_TASK": "gpus-per-task",
    "GRES": "gres",
    "MEM_PER_CPU": "mem-per-cpu",
    "MEM_PER_GPU": "mem-per-gpu",
    "MEM_PER_NODE": "mem",
    "OVERCOMMIT": "overcommit",
    "PARTITION": "partition",
    "QOS": "qos",
    "RESERVATION": "reservation",
    "SIGNAL": "signal",
    "TIMELIMIT": "time",
}
SALLOC_VARIABLES = {f"SALLOC_{key}": name for key, name in _VARIABLES.items()}
SBATCH_VARIABLES = {f"SBATCH_{key}": name for key, name in _VARIABLES.items()} | {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_ERROR": "error",
    "SBATCH_EXPORT": "export",
    "SBATCH_INPUT": "input",
    "SBATCH_JOB_NAME": "job-name",
    "SBATCH_NO_REQUEUE": "no-requeue",
    "SBATCH_OPEN_MODE": "open-mode",
    "SBATCH_OUTPUT": "output",
    "SBATCH_REQUEUE": "requeue",
    "SBATCH_WAIT": "wait",
}
SRUN_VARIABLES = {
    "SLURM_EXACT": "exact",
    "SLURM_EXPORT_ENV": "export",
    "SLURM_KILL_BAD_EXIT": "kill-on-bad-exit",
    "SLURM_LABELIO": "label",
    "SLURM_MPI_TYPE": "mpi",
    "SLURM_OPEN_MODE": "open-mode",
    "SLURM_OVERLAP": "overlap",
    "SRUN_CPUS_PER_TASK": "cpus-per-task",
}

_RIVALS = (("mem", "mem-per-cpu", "mem-per-gpu"), ("requeue", "no-requeue"))


def layered(*layers: Given) -> Given:
    """Each overrides those before it, also where two options say one thing in different ways."""
    given: Given = {}
    for layer in layers:
        for rivals in _RIVALS:
            if not layer.keys().isdisjoint(rivals):
                given = {name: value for name, value in given.items() if name not in rivals}
        given |= layer
    return given
