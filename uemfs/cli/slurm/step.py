"""What an srun asks of the allocation that it runs in."""

import errno
import os

from uemfs.cli.slurm.parsing import Given
from uemfs.cli.slurm.prologue import Prologue
from uemfs.cli.slurm.request import TAG, TaskLayout, check_binding, count, node_range, node_terms
from uemfs.cli.slurm.site import SlurmSite, own_allocation
from uemfs.cli.slurm.values import MIB, expanded, parse_count, parse_limit
from uemfs.client.job import Job
from uemfs.model.names import SLURM_ALLOCATION
from uemfs.model.placeholders import escaped

GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")


class JobStep:
    def __init__(self, site: SlurmSite, given: Given, job_id: str, name: str) -> None:
        check_binding(given)
        self._site, self._given, self._name = site, given, given.get("job-name") or name
        self.ignored: list[str] = []
        self.outer = outer = Job(site.session, job_id).info()
        if outer["exit"] or not outer["nodes"]:
            raise self._refusal("Job/step already completing or completed, or not yet running")
        nodes = outer["nodes"].split(",")
        if given.get("exclude"):
            nodes = [it for it in nodes if it not in expanded(given["exclude"].lower())]
        if given.get("nodelist") and not {*expanded(given["nodelist"].lower())} <= {*nodes}:
            raise self._refusal("Requested node configuration is not available")
        nodes = nodes[parse_count("relative", given.get("relative", "0"), 0) :]
        if not nodes:
            raise self._refusal("Requested node configuration is not available")
        if given.keys().isdisjoint(("nodes", "ntasks")):  # it takes every node, and so those named
            self._given = given = given | {"nodelist": ""}
        self.layout = layout = self._layout(len(nodes))
        tests = node_terms(given)
        if "relative" in given:
            tests.append(f"name={','.join(nodes[: layout.nodes])}")
        has_gpus = not given.keys().isdisjoint(GPU_OPTIONS)
        if layout.nodes > len(nodes) or layout.gpus > int(outer["gpus"]):
            raise self._refusal("Requested node configuration is not available")
        if layout.cpus > int(outer["cpus"]):
            raise self._refusal("More processors requested than permitted")
        if layout.mib * MIB > int(outer["mem"]) > 0:
            raise self._refusal("Memory required by task is not available")
        self.limit_s = parse_limit(given["time"]) if "time" in given else 0
        self.terms = [
            *tests,
            f"num={layout.nodes}",
            *[f"time={self.limit_s}s"] * bool(self.limit_s),
        ]
        if "overlap" in given:
            self.terms.append(f"beside={job_id}")
            return
        is_exact = not given.keys().isdisjoint(("exact", "exclusive", "cpus-per-task"))
        self.terms += [f"in={job_id}", f"cpus={layout.cpus if is_exact else 'all'}"]
        self.terms.append(f"gpus={layout.gpus if has_gpus else outer['gpus']}")
        self.terms += [f"mem={layout.mib}M"] * bool(layout.mib and int(outer["mem"]))

    def tags(self) -> list[str]:
        return ["tag", f"name={self._name}"]

    def settings(self) -> list[list[str]]:
        """A job beside another would get that one's environment and directory."""
        if "overlap" not in self._given:
            return []
        own = [escaped(f"{k}={v}") for k, v in os.environ.items() if not k.startswith("UEM_")]
        return [["env", *own]] + [["dir", escaped(os.getcwd())]] * ("chdir" not in self._given)

    def describe(self, prologue: Prologue, job: Job) -> None:
        outer, step = self.outer, job.id.rpartition(".")[2]
        prologue.add(f"export {SLURM_ALLOCATION}={outer['id']}")
        if outer["id"] != own_allocation():
            number, nodes = outer["id"].rpartition(".")[2], outer["nodes"]
            prologue.export(JOB_ID=number, JOBID=number, JOB_NAME=outer["name"])
            prologue.export(JOB_NODELIST=nodes, NODELIST=nodes, JOB_NUM_NODES=outer["num"])
            prologue.export(JOB_USER=outer["user"])
        prologue.export(STEP_ID=step, STEPID=step)
        prologue.describe_options(self._given, self.layout)

    def _layout(self, usable: int) -> TaskLayout:
        """What its options leave open, it takes from the job's."""
        given, inherited = self._given, self.outer.get(f"{TAG}ntasks", "")
        if self.outer["id"] == own_allocation():
            inherited = os.environ.get("SLURM_NTASKS", "")
        least, most = node_range(given)
        nodes = max(least, min(most, usable)) if most else usable
        per_node = count(given, "ntasks-per-node")
        tasks = count(given, "ntasks") or nodes * per_node
        tasks = tasks or (parse_count("ntasks", inherited) if inherited else nodes)
        if per_node and not most:
            nodes = min(nodes, -(-tasks // per_node))
        if "cpus-per-task" not in given and (each := self.outer.get(f"{TAG}cpus-per-task")):
            fitting = int(self.outer["cpus"]) // -(-tasks // max(min(nodes, tasks), 1))
            given = given | {"cpus-per-task": str(max(1, min(int(each), fitting)))}
        return TaskLayout(given, max(min(nodes, tasks), 1), tasks)

    def _refusal(self, cause: str) -> OSError:
        number = self._site.slurm_id(self.outer["id"])
        return OSError(errno.EINVAL, f"Unable to create step for job {number}: {cause}")
