"""What a node's `info` says of its operating system."""

from collections.abc import Iterable, Mapping

Info = Mapping[str, str]

MEASURED = frozenset({"load", "load_linux", "load_lwk", "noise"})  # they change by themselves
KEYS = MEASURED | {"os_profile", "os_parameters", "launcher", "os_partition", "retunable"}

_FAILED = " failed: "


def configuration(info: Info) -> str:
    """Nodes for which this is the same are taken to run a job equally fast."""
    keys = {"os", "os_profile", "lwkcpus", *info.get("os_parameters", "").split(",")}
    if info.get("launcher") != "none":
        keys.add("launcher")
    present = sorted(keys & info.keys(), key=lambda key: (not key.startswith("os"), key))
    return " ".join(f"{key}={info[key]}" for key in present)


def joint_configuration(nodes: Iterable[Info]) -> str:
    return " + ".join(sorted(set(map(configuration, nodes))))


def retunable_text(allowed: Mapping[str, Iterable[str]]) -> str:
    return ",".join(f"{key}:{value}" for key, values in allowed.items() for value in values)


def retunings(info: Info) -> list[tuple[str, str]]:
    """The parameters, and their values, to which the node may change itself."""
    entries = (entry.partition(":") for entry in info.get("retunable", "").split(","))
    return [(key, value) for key, colon, value in entries if colon]


def retuning_reason(parameter: str, value: str, fault: str = "") -> str:
    """Why a node is drained while it changes, and after it has failed to."""
    return f"retuning {parameter} to {value}" + (f"{_FAILED}{fault}" if fault else "")


def retuning_in(reason: str) -> tuple[str, str, bool] | None:
    """The parameter and value in such a reason, and whether it failed."""
    what, failed, _ = reason.partition(_FAILED)
    match what.split(" "):
        case ["retuning", parameter, "to", value]:
            return parameter, value, bool(failed)
    return None
