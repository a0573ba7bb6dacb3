"""srun. In an allocation its step is a job with `in=`, and elsewhere it is a job of its own."""

import errno
import gc
import os
import shutil
import threading
import time
from contextlib import suppress
from shlex import quote

from uemfs.cli.attached import AttachedJob, input_is_empty
from uemfs.cli.parser import Misuse
from uemfs.cli.run import failure_to_start
from uemfs.cli.slurm.allocating import allocate
from uemfs.cli.slurm.job_options import SRUN, SRUN_VARIABLES, layered
from uemfs.cli.slurm.parsing import Given, unsupported
from uemfs.cli.slurm.prologue import Prologue, appends, file_name, restrict_environment
from uemfs.cli.slurm.request import SlurmRequest, TaskLayout, directory_of, parse_warning
from uemfs.cli.slurm.site import SlurmSite, own_allocation
from uemfs.cli.slurm.step import GPU_OPTIONS, JobStep
from uemfs.cli.streams import complain
from uemfs.client.job import Job, hold, start
from uemfs.model.placeholders import escaped

# The node sets these from `procs`, and Slurm leaves them to the user.
_THREADS = ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "JULIA")
_HEAD_BYTES = 1 << 18  # of a program, where the names of its libraries are
_RECHECK_S = 10.0  # for a change of the time limit
# A signal for the task reaches these processes too, and they must outlive it.
_LABELLING = """
_signals='HUP INT QUIT USR1 USR2 ALRM TERM XCPU'; trap : $_signals; set -o pipefail
_label() { trap '' $_signals; exec sed -u "s/^/$0/"; }
{ trap : $_signals; "$@" 2>&1 >&3 3>&- | _label >&2; } 3>&1 | _label
"""


def main(words: list[str]) -> int:
    gc.enable()
    typed, argv = SRUN.parse(words)
    given = layered(SRUN.from_variables(SRUN_VARIABLES), typed)
    if given.get("mpi") == "list":
        complain("srun", "MPI types are none and pmi2")
        return 0
    if not argv:
        raise OSError(errno.EINVAL, "No command given to execute.")
    site, prologue, name = SlurmSite(), Prologue(), os.path.basename(argv[0])
    outer = site.tree_id(given["jobid"]) if "jobid" in given else own_allocation()
    launcher = ""
    if outer and outer == own_allocation():
        launcher = os.environ.get("UEM_MASTER_ADDR", "")
        if given.keys().isdisjoint(GPU_OPTIONS):
            given |= SRUN.from_variables({"SLURM_GPUS_PER_TASK": "gpus-per-task"})
        given = SRUN.from_variables({"SLURM_GPU_BIND": "gpu-bind"}) | given
    plan = JobStep(site, given, outer, name) if outer else SlurmRequest(site, given, name)
    SRUN.note_ignored(given, *plan.ignored)
    layout, has_input = plan.layout, "pty" in given or not input_is_empty()
    has_input &= given.get("input", "all").lower() in ("all", "0")
    settings = [["transient"], plan.tags(), *_member_settings(given, layout, argv[0])]
    settings += [] if has_input else [["stdin", os.devnull]]
    if "signal" in given:
        _, number, before_s = parse_warning(given["signal"], plan.limit_s)
        settings.append(["warn", f"{number}@{before_s}s"])
    if "/" not in argv[0]:
        argv[0] = shutil.which(argv[0]) or argv[0]  # --export may take the PATH away
    restrict_environment(given, is_new_job=not outer, overrides=False)
    if isinstance(plan, JobStep):
        job = hold(site.session, "cloud" if "immediate" in given else "wait", "/".join(plan.terms))
    else:
        job = allocate(plan, "srun")
    with job:
        info = job.info()
        if isinstance(plan, JobStep):
            plan.describe(prologue, job)
            settings += plan.settings()
        else:
            prologue.describe_job(plan, info["cpus"])
            prologue.export(STEP_ID=0, STEPID=0)
        prologue.export(STEP_NODELIST=info["nodes"])
        prologue.describe_task(given, layout, int(info["cpus"]) or layout.cpus)
        prologue.describe_launcher(launcher)
        _connect_streams(prologue, given, layout)
        _empty_shared_files(site, given, outer or job.id, job, info["nodes"].split(","))
        for key in (f"{it}_NUM_THREADS" for it in _THREADS):
            prologue.add(f"{key}={quote(os.environ[key])}" if key in os.environ else f"unset {key}")
        prologue.offer_commands()
        shell = ["/bin/bash", "-pc", f'{prologue}\nexec -- "$@"', "srun"]
        try:
            start(job, [*shell, *map(escaped, argv)], settings)
        except OSError as error:
            return failure_to_start(job, error, "srun: error")
        if isinstance(plan, JobStep) and (warning := plan.outer.get("slurm.signal")):
            arguments = Job(site.session, outer), job, warning
            threading.Thread(target=_warn, args=arguments, daemon=True).start()
        attached = AttachedJob(job, "srun")
        status = (attached.run_with_terminal if "pty" in given else attached.run)(has_input)
        if status > 0 and (reason := attached.info.get("reason")):
            complain("srun: error", reason)
        return _highest(site, job, attached.info, layout, status, ["failfast"] in settings)


def _member_settings(given: Given, layout: TaskLayout, program: str) -> list[list[str]]:
    settings = [["procs", str(layout.most)]]
    if "cpus-per-task" in given and "overlap" not in given:
        settings.append(["threads", str(layout.cpus_per_task)])
    if "chdir" in given:
        settings.append(["dir", escaped(directory_of(given))])
    if given.get("kill-on-bad-exit", "0") != "0":
        settings.append(["failfast"])
    if "pty" in given:
        from uemfs.cli.terminal import pty_command

        if layout.tasks > 1:
            raise unsupported("--pty with several tasks", "add -n1")
        settings.append(pty_command())
    kind = given.get("mpi") or ("pmi2" if layout.tasks > 1 and _links_mpi(program) else "none")
    if kind not in ("none", "pmi2"):
        raise unsupported(f"--mpi={kind}", "MPICH runs with --mpi=pmi2, and Open MPI by mpirun")
    if kind == "pmi2" and len(set(layout.counts)) > 1:
        raise unsupported("MPI with more ranks on some nodes than on others")
    return settings + [["mpi"]] * (kind == "pmi2")


def _links_mpi(program: str) -> bool:
    """Sites make MPI the default, and without it each rank would run alone as rank 0."""
    with suppress(OSError), open(shutil.which(program) or program, "rb") as file:
        head = file.read(_HEAD_BYTES)
        return head.startswith(b"\x7fELF") and b"\0libmpi" in head
    return False


def _connect_streams(prologue: Prologue, given: Given, layout: TaskLayout) -> None:
    source = given.get("input", "all")
    if any(given.get(it, "").isdigit() for it in ("output", "error")):
        raise unsupported("a task's number for --output or --error")
    if source.isdigit() and source != "0":
        raise Misuse("--input takes a file, all, none or 0")
    if source == "0":
        prologue.add("((SLURM_PROCID == 0)) || exec < /dev/null")
    elif source.lower() != "all":
        prologue.read_from(source)
    output = "" if given.get("output") == "all" else given.get("output", "")
    prologue.open_files(given, output, _is_per_task)
    prologue.find_program()
    if "label" in given:  # the verb would give the member's rank, and miss files
        prologue.add(
            f'printf -v _label "%{len(str(layout.tasks - 1))}d: " $SLURM_PROCID\n'
            f'set -- /bin/bash -pc {quote(_LABELLING)} "$_label" "$@"'
        )


def _is_per_task(pattern: str) -> bool:
    return file_name(pattern, {"t": "0"}) != file_name(pattern, {"t": "1"})


def _empty_shared_files(
    site: SlurmSite, given: Given, outer: str, job: Job, nodes: list[str]
) -> None:
    """Here, since one task that emptied a file would lose what another had written."""
    env, number = os.environ, outer.rpartition(".")[2]
    step = "0" if outer == job.id else job.id.rpartition(".")[2]
    for pattern in (given[it] for it in ("output", "error") if given.get(it)):
        if appends(given) or _is_per_task(pattern) or pattern.lower() in ("all", "none"):
            continue
        values = {"j": number, "J": f"{number}.{step}", "s": step, "u": site.user}
        values |= {"A": env.get("SLURM_ARRAY_JOB_ID", number)}
        values |= {"a": env.get("SLURM_ARRAY_TASK_ID", "4294967294")}
        values |= {"x": env.get("SLURM_JOB_NAME") or given.get("job-name", "")}
        for index, node in enumerate(nodes):
            name = file_name(pattern, values | {"N": node, "n": str(index)})
            with suppress(OSError):  # the task says why, if it cannot open it either
                os.truncate(os.path.join(directory_of(given), name), 0)


def _warn(outer: Job, step: Job, warning: str) -> None:
    """Give the step sbatch's `--signal`, if that falls due while it runs."""
    was_ahead = False
    with suppress(OSError):  # one of the two has ended
        while True:
            info = outer.info()
            limit_s = float(info["time"] or "inf")
            _, name, before_s = parse_warning(warning, limit_s)
            if (left_s := float(info["started"]) + limit_s - before_s - time.time()) <= 0:
                return step.ctl("signal", name) if was_ahead else None
            was_ahead = True
            time.sleep(min(left_s, _RECHECK_S))


def _highest(
    site: SlurmSite, job: Job, info: dict[str, str], layout: TaskLayout, status: int, is_first: bool
) -> int:
    """srun's status is the highest of its tasks', and a job's that of the first to fail."""
    if status > 0 and info.get("state") == "failed" and layout.tasks > 1 and not is_first:
        import json

        with suppress(OSError):
            lines = site.session.read_file(f"proc/{job.id}/events").splitlines()
            return max(status, *(int(json.loads(it).get("exit", 0)) for it in lines))
    return status
