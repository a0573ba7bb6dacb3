"""The options that several commands share."""

from uemfs.cli.parser import Option, Options, whole

_COUNT = whole(1, 999_999)

ADDR = Option("--addr ADDRESS", "the server: a socket's path or HOST:PORT")
NAME = Option("--name NAME", "a name for `uem ps` and for queries")
NOW = Option("--now", "fail if the nodes are not free, instead of waiting")
EXPORT = Option("--export", "let it see this directory, live, on nodes that do not share it")
ALLOW_OTHER = Option("--allow-other", "let other users into the mount, each as themselves")

# Each of these sends the job the verb of its name.
VERB_OPTIONS = [
    Option("--label", "lead each line of output with its member's rank"),
    Option("--failfast", "end all members as soon as one fails"),
    Option("--procs N", "start N members on each node (default: 1)", _COUNT),
    Option("--threads N", "give each member N of the CPUs, and say so in OMP_NUM_THREADS", _COUNT),
    Option("--mpi", "start the members as the ranks of an MPICH program"),
    Option("--malleable", "let other jobs use the CPUs that it leaves idle"),
]


def on(meaning: str) -> Option:
    return Option("--on TERMS", meaning, separator="/")


def verb_lines(options: Options, declared: list[Option]) -> list[list[str]]:
    """The ctl lines for those of the declared options that were given."""
    values = ((option.key, getattr(options, option.key)) for option in declared)
    return [
        [verb] if value is True else [verb, str(value)]
        for verb, value in values
        if value is not None and value is not False
    ]


def has_cpus(terms: str) -> bool:
    return "/cpus=" in f"/{terms.lower()}"


def cpus_needed(options: Options) -> int:
    """On each node, for --procs and --threads."""
    return int((options.procs or 1) * (options.threads or 1))
