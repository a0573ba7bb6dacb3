"""What the user wants of sbatch. It obeys an option's last value, so ours must include theirs."""

from typing import NamedTuple

from uemfs.registry.providers import hostlist
from uemfs.registry.providers.options import BadOption, Options

_OURS = {  # by each of sbatch's spellings, what to do instead
    **dict.fromkeys(("-N", "--nodes", "-n", "--ntasks", "--ntasks-per-node"), "set `nodes`"),
    **dict.fromkeys(("-c", "--cpus-per-task"), "set `cpus`"),
    **dict.fromkeys(("-t", "--time"), "set `time`"),
    "--mem": "set `mem`",
    **dict.fromkeys(("-J", "--job-name", "-a", "--array", "-M", "--clusters"), "remove it"),
    **dict.fromkeys(("--wrap", "-W", "--wait", "--test-only"), "remove it"),
}
_READ = {
    **dict.fromkeys(("-p", "--partition"), "partition"),
    **dict.fromkeys(("-C", "--constraint"), "constraint"),
    **dict.fromkeys(("-x", "--exclude"), "exclude"),
    "--gres": "gres",
}


class Wishes(NamedTuple):
    partition: str
    constraint: str
    excluded: list[str]
    gres: str
    is_exclusive: bool
    passed: list[str]  # as they are


def wishes_in(options: Options) -> Wishes:
    read = {key: options.text(key) for key in ("partition", "constraint")}
    given = {key: options.text(key) for key in ("account", "qos", "reservation")}
    passed = [f"--{key}={value}" for key, value in given.items() if value]
    words, may_be_value = list(options.words("options")), False
    while words:
        word = words.pop(0)
        name, _, value = word.partition("=") if word[:2] == "--" else (word[:2], "", word[2:])
        if name in _OURS:
            raise BadOption("options", f"the provider chooses {name} itself; {_OURS[name]}")
        if word == "--" or not (word.startswith("-") or may_be_value):  # it would be the script
            raise BadOption("options", f"{word!r} is no option; a COMMAND must follow the word --")
        if name not in _READ:
            passed.append(word)
        elif value or (words and not words[0].startswith("-")):
            read[_READ[name]] = value or words.pop(0)
        else:
            raise BadOption("options", f"{name} needs a value")
        may_be_value = word == name and word.startswith("-") and name not in _READ
    try:
        excluded = hostlist.expand(read["exclude"]) if "exclude" in read else []
    except ValueError as error:
        raise BadOption("options", f"--exclude: {error}") from None
    passed += [f"--partition={read['partition']}"] if read["partition"] else []
    gres, is_exclusive = read.get("gres", ""), "--exclusive" in passed
    return Wishes(read["partition"], read["constraint"], excluded, gres, is_exclusive, passed)
