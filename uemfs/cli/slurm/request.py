"""What the options of sbatch, srun and salloc ask for, as terms and tags."""

import errno
import os
import re

from uemfs.cli.parser import Misuse
from uemfs.cli.slurm.parsing import Given, listed, unsupported
from uemfs.cli.slurm.site import DEFAULT_PARTITION, UNENDED, Info, SlurmSite
from uemfs.cli.slurm.values import (
    MIB,
    expanded,
    invalid,
    parse_count,
    parse_limit,
    parse_mib,
    parse_moment,
)
from uemfs.client.job import shortfall
from uemfs.client.search import infos

TAG = "slurm."  # before the keys of the tags that keep what only Slurm's commands show

_TAGGED = ("account", "comment", "constraint", "cpus-per-task", "dependency", "partition", "qos")
_DEPENDENCIES = {"afterok": "after", "afterany": "afterany", "afternotok": "afternotok"}
_MOST_NODES = 100_000
_LATEST_WARNING_S = 30  # after the start, for one that would be due before it


class TaskLayout:
    """How many tasks each node has, and what each node needs for them."""

    def __init__(self, given: Given, nodes: int, tasks: int) -> None:
        if nodes > _MOST_NODES:
            raise OSError(errno.EINVAL, "Node count specification invalid")
        self.nodes, self.tasks = nodes, tasks
        most, (least, fuller) = count(given, "ntasks-per-node"), divmod(tasks, nodes)
        self.counts = [least + (index < fuller) for index in range(nodes)]
        self.most = self.counts[0]
        if most and self.most > most:
            raise Misuse(f"{nodes} nodes with --ntasks-per-node={most} cannot run {tasks} tasks")
        self.gpus, self.gpu_type = _gpus(given, nodes, self.most)
        self.cpus_per_task = count(given, "cpus-per-task") or 1
        for_gpus = self.gpus * count(given, "cpus-per-gpu")
        self.cpus = max(self.most * self.cpus_per_task, for_gpus, count(given, "mincpus"))
        each = {"mem": 1, "mem-per-cpu": self.cpus, "mem-per-gpu": self.gpus}
        if len(sizes := [parse_mib(it, given[it]) * each[it] for it in each if it in given]) > 1:
            raise Misuse("--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive")
        self.mib = sum(sizes)

    def fits(self, node: Info) -> bool:
        needs = {"cpus": self.cpus, "mem": self.mib * MIB, "gpus": self.gpus}
        return all(int(node.get(key) or 0) >= amount for key, amount in needs.items())


class SlurmRequest:
    """A job of its own, as opposed to a step in another's allocation."""

    def __init__(self, site: SlurmSite, given: Given, name: str) -> None:
        check_binding(given)
        self.site, self.given, self.name = site, given, given.get("job-name") or name
        self.ignored: list[str] = []
        self.partition = given.get("partition") or DEFAULT_PARTITION
        self.limit_s = parse_limit(given["time"]) if "time" in given else 0
        queue, tests = self._partition_terms()
        tests += node_terms(given) + self._features()
        self.layout = layout = self._layout(tests)
        self.needs = [*tests, *([_feature(layout.gpu_type)] if layout.gpu_type else [])]
        self.needs += [f"num={layout.nodes}", f"cpus={layout.cpus}"]
        self.needs += ["cpus=all"] * (given.get("exclusive") in ("", "1", "exclusive"))
        self.needs += [f"mem={layout.mib}M"] * bool(layout.mib)
        self.needs += [f"gpus={layout.gpus}"] * bool(layout.gpus)
        self.terms = self.needs + queue + self._conditions()
        self.terms += [f"time={self.limit_s}s"] * bool(self.limit_s)
        self.terms += (f"prefer:{_feature(it)}" for it in _all_of(given.get("prefer", "")))
        if "nice" in given:
            self.terms.append(priority_term(given["nice"] or "100"))

    def require_possible(self) -> None:
        """As Slurm does, unless a provider may bring such nodes."""
        if not self.site.has_providers and (
            short := shortfall(self.site.session, "/".join(self.needs))
        ):
            raise OSError(errno.EINVAL, f"Requested node configuration is not available: {short}")

    def tags(self, **others: str) -> list[str]:
        kept = {name: self.given[name] for name in _TAGGED if name in self.given} | others
        kept |= {"ntasks": str(self.layout.tasks)} if self.layout.tasks > 1 else {}
        return ["tag", f"name={self.name}", *(f"{TAG}{key}={it}" for key, it in kept.items())]

    def _partition_terms(self) -> tuple[list[str], list[str]]:
        """For the queue, and for the nodes."""
        names, site = [it.lower() for it in listed(self.given, "partition")], self.site
        if queues := [it for it in names if it in site.queues]:
            return [f"queue={queues[0]}"], []
        if not names or (DEFAULT_PARTITION in names and not site.node_partitions):
            return [], []
        if known := [it for it in names if it in site.node_partitions]:
            return [], [f"partition={','.join(known)}"]
        if DEFAULT_PARTITION not in names and (others := site.queues + site.node_partitions):
            fault = f"invalid partition specified: {self.partition}; there are {', '.join(others)}"
            raise OSError(errno.EINVAL, fault)
        self.ignored.append("--partition")
        return [], []

    def _features(self) -> list[str]:
        terms = []
        for part in _all_of(self.given.get("constraint", "")):
            choices = [_feature(it) for it in part.split("|")]
            if len(choices) > 1:  # no term says "or", so list the nodes
                found = (infos(self.site.session, "kind=node", it) for it in choices)
                names = sorted({node["name"] for nodes in found for node in nodes})
                choices = [f"name={','.join(names)}"] if names else choices
            terms.append(choices[0])
        return terms

    def _layout(self, tests: list[str]) -> TaskLayout:
        """On the fewest nodes that can hold the tasks."""
        given = self.given
        least, most = node_range(given)
        tasks, per_node = count(given, "ntasks"), count(given, "ntasks-per-node")
        if not tasks:
            return TaskLayout(given, least, least * (per_node or 1))
        least = max(min(least, tasks), -(-tasks // per_node) if per_node else 1)
        least = min(least, most or least)
        if least == min(most or tasks, tasks):
            return TaskLayout(given, least, tasks)
        nodes = infos(self.site.session, "kind=node", *tests)
        for number in range(least, min(most or tasks, tasks, len(nodes)) + 1):
            layout = TaskLayout(given, number, tasks)
            if sum(map(layout.fits, nodes)) >= number:
                return layout
        return TaskLayout(given, least, tasks)

    def _conditions(self) -> list[str]:
        terms = dependency_terms(self.site, self.given.get("dependency", ""), self.name)
        if "begin" in self.given:
            terms.append(f"begin={parse_moment('begin', self.given['begin'], ahead=True):.0f}")
        return terms


def count(given: Given, name: str) -> int:
    """0 if it is not given."""
    return parse_count(name, given[name]) if name in given else 0


def priority_term(nice: str) -> str:
    amount = parse_count("nice", nice.removeprefix("-"), 0)
    return f"priority={amount if nice.startswith('-') else -amount}"


def node_range(given: Given) -> tuple[int, int]:
    """The least and the most nodes; 0 for no most."""
    first, dash, last = given.get("nodes", "").partition("-")
    least = parse_count("nodes", first) if "nodes" in given else 0
    most = parse_count("nodes", last, least) if dash else least
    if given.get("nodelist"):
        named = len(set(expanded(given["nodelist"])))
        if least > named:
            raise unsupported("a --nodelist with fewer nodes than --nodes", "name them all")
        return (least, most) if 0 < most < named else (named, named)
    return least or 1, most


def node_terms(given: Given) -> list[str]:
    tests = {"nodelist": "name=", "exclude": "name!="}
    return [test + ",".join(expanded(given[it])) for it, test in tests.items() if given.get(it)]


def check_binding(given: Given) -> None:
    if given.get("distribution", "*").partition(":")[0].partition(",")[0] not in ("*", "block"):
        raise unsupported(f"--distribution={given['distribution']}", "tasks go in blocks")
    if given.get("gpu-bind", "none").removeprefix("verbose,") not in ("none", "closest"):
        raise unsupported(f"--gpu-bind={given['gpu-bind']}", "use --gpus-per-task")
    if given.get("exclusive") in ("user", "mcs"):
        raise unsupported(f"--exclusive={given['exclusive']}")


def dependency_terms(site: SlurmSite, text: str, name: str) -> list[str]:
    if "?" in text:
        raise unsupported("a --dependency with `?`")
    terms = []
    for part in filter(None, text.split(",")):
        kind, *ids = ("afterany:" * part[0].isdigit() + part).split(":")
        if kind.lower() == "singleton":
            jobs = site.jobs(UNENDED, f"user={site.user}")
            kind, ids = "afterany", [it["id"] for it in jobs if _is_namesake(it, name)]
        elif kind.lower() in ("after", "aftercorr", "afterburstbuffer"):
            raise unsupported(f"--dependency={kind}", "use afterok, afternotok or afterany")
        elif kind.lower() not in _DEPENDENCIES or not ids:
            raise OSError(errno.EINVAL, f"Job dependency problem: {part!r}")
        ids = [site.tree_id(it) for it in ids]
        for first in range(0, len(ids), 50):  # a term's length is limited
            terms.append(f"{_DEPENDENCIES[kind.lower()]}={','.join(ids[first : first + 50])}")
    return terms


def parse_warning(text: str, limit_s: float) -> tuple[bool, str, float]:
    """From `--signal`: whether it is for the batch shell, the signal, and how long before."""
    from uemfs.model.signals import parse_signal

    if not (found := re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@(\d{1,5}))?", text.upper())):
        raise invalid("signal", text)
    try:
        parse_signal(found[2])
    except ValueError:
        raise invalid("signal", text) from None
    before_s: float = max(int(found[3] or 60), 1)
    if 0 < limit_s <= before_s:
        before_s = limit_s - min(limit_s / 2, _LATEST_WARNING_S)
    return "B" in (found[1] or ""), found[2], before_s


def directory_of(given: Given) -> str:
    return os.path.abspath(given.get("chdir", ""))


def _is_namesake(job: Info, name: str) -> bool:
    return job["name"] == name and job.keys().isdisjoint(("index", "in", "beside"))


def _all_of(constraint: str) -> list[str]:
    if re.search(r"[\[*]", constraint) or ("|" in constraint and "&" in constraint):
        raise unsupported(f"--constraint={constraint}", "join features with only & or only |")
    return [it for it in re.split("[&,]", constraint.strip("()")) if it]


def _feature(word: str) -> str:
    """A bare word is the key or the value of a tag; but two such words are requests."""
    if not re.fullmatch(r"\w[\w.+=-]*", word):
        raise invalid("constraint", word)
    return f"{word}~" if word.lower() in ("spot", "malleable") else word


def _gpus(given: Given, nodes: int, tasks: int) -> tuple[int, str]:
    """How many each node needs for that many tasks, and their type."""
    asked = [it for it in given.items() if it[0] in ("gpus", "gpus-per-node", "gpus-per-task")]
    for resource in listed(given, "gres"):
        kind, _, rest = resource.removeprefix("gres:").removeprefix("gres/").partition(":")
        if kind.lower() not in ("gpu", "none"):
            raise unsupported(f"--gres={resource}", "only gpu is")
        asked.append(("gres", rest if kind.lower() == "gpu" else "0"))
    most, model = 0, ""
    for option, text in asked:
        if not (found := re.fullmatch(r"(?:([\w.+-]*[A-Za-z][\w.+-]*)(?::|$))?(\d{0,6})", text)):
            raise invalid(option, text)
        number = int(found[2] or 1) * (tasks if option == "gpus-per-task" else 1)
        most = max(most, -(-number // nodes) if option == "gpus" else number)
        model = found[1] or model
    return most, model
