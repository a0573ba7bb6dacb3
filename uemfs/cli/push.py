"""`uem push`: a pipeline, or a script with pipelines, spread over the cluster."""

import os
import re
import shlex
import signal

from uemfs import interpreter
from uemfs.cli.attached import AttachedJob, input_is_empty
from uemfs.cli.run import await_turn
from uemfs.cli.streams import complain, printable, show
from uemfs.cli.syntax import MISUSED, Misuse, Syntax
from uemfs.client.address import find
from uemfs.client.caller import own_directory
from uemfs.client.job import hold
from uemfs.client.session import Session
from uemfs.node.shepherd.engine.shell import Shell
from uemfs.push.explain import graph
from uemfs.push.launch import Ends, check_records, check_syntax, launch, record_module
from uemfs.push.order import PipelineSpec, bytes_of, text_of
from uemfs.push.plan import PipelinePlan
from uemfs.push.records import Records
from uemfs.push.room import fit
from uemfs.push.script import MAX_SCRIPT_BYTES, Pipeline, Script, decoded
from uemfs.push.shell import ScriptError

_NAME = "uem push"
_FLAGS = ("now", "detach", "null", "export")
_STATE = "UEM_PUSH_STATE"  # commands that give a stage what bash cannot export
_ARRAY = re.compile(r"\b([A-Za-z_]\w*)(?:\[|=\()", re.ASCII)
_SYNTAX = Syntax(
    "push [SCRIPT] [ARG...]",
    "Run a pipeline on the cluster, its data going from node to node. Stages are shell\n"
    "commands, joined by\n"
    "  |             a pipe\n"
    "  |<   |<[N]    fan-out: deal the records to N copies of the next stage\n"
    "  >|<  >|<[N]   the hash pipe: likewise, but equal keys go to the same copy\n"
    "  >|            fan-in: gather the copies' records into one stream\n"
    "In a script, all that is not a pipeline runs here. ARGs are its $1, $2 and so on.",
    {
        "-c, --command TEXT": "the pipeline or script, in place of a file",
        "--on TERMS": "the nodes, such as os=mos or num=4/cpus=2 (default: what it needs)",
        "--now": "fail if the nodes are not free, instead of waiting",
        "--export": "let the stages see this directory, on nodes that do not share it",
        "--explain": "print the graph and run nothing",
        "-d, --detach": "print the job's id and leave it running, with no input",
        "-0, --null": "records end with NUL, not with a newline",
        "-k, --key FIELD": "hash this field (default: 1); 0 is the whole record",
        "-t, --delimiter TEXT": "what separates fields (default: blanks)",
        "--records MODULE": "a Python file, or an installed name, that cuts, keys or merges",
        "--pipeline N": "take only the script's Nth pipeline",
        "--python PATH": "a Python on the nodes that has uemfs (default: their daemons')",
    },
    """uem push -c 'cat *.txt |< tr -cs A-Za-z "\\n" >|< sort | uniq -c >| sort -rn | head'""",
)
_OWN_FAILURE = re.compile(r"(rank \d+ on \S+: )?exited with status \d+")  # the stage has been named


def push(arguments: list[str]) -> int:
    options, operands = _SYNTAX.parse(_with_delimiter_apart(arguments))
    if "command" not in options and not operands:
        raise Misuse("give -c 'PIPELINE', or a script file")
    if "export" in options and "detach" in options:
        raise Misuse("--export lasts only while this command runs, so it cannot --detach")
    path = "" if "command" in options else operands.pop(0)
    try:
        records = _records(options)
        script = Script(decoded(_read(path) if path else os.fsencode(options["command"])))
        chosen = _chosen(script, options)
        words = [path or "push", *operands]
        if "explain" in options or "pipeline" in options or script.is_one_pipeline:
            return max([_push(script, it, records, options, words) for it in chosen])
        if "detach" in options and len(chosen) > 1:
            cause = f"--detach takes one pipeline, and the script has {len(chosen)}"
            raise Misuse(f"{cause}: choose with --pipeline N")
        return _interpret(script, options, words)
    except ValueError as error:
        complain(_NAME, f"{path}: {error}" if path and type(error) is ScriptError else str(error))
        return MISUSED


def _with_delimiter_apart(arguments: list[str]) -> list[str]:
    """`-t,` is how sort takes it."""
    count = [*arguments, "--"].index("--")
    return [re.sub(r"(?s)^-t(.)\Z", r"-t=\1", it) for it in arguments[:count]] + arguments[count:]


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(MAX_SCRIPT_BYTES + 1)
    except OSError:
        if "|" in path:
            raise Misuse(f"there is no file {path!r}; put -c before a pipeline") from None
        raise


def _records(options: dict[str, str]) -> Records:
    delimiter = options.get("delimiter")
    if delimiter == "":
        raise Misuse("--delimiter must not be empty")
    records = Records(
        null="null" in options,
        field=_number(options, "key", 1),
        delimiter="\t" if delimiter == r"\t" else delimiter and text_of(delimiter),
    )
    if "records" in options:
        module, source = record_module(options["records"])
        check_records(records := records._replace(module=module, source=source))
    return records


def _number(options: dict[str, str], name: str, default: int) -> int:
    if not re.fullmatch("[0-9]{1,9}", text := options.get(name, str(default))):
        raise Misuse(f"--{name} takes one whole number, not {text!r}")
    return int(text)


def _chosen(script: Script, options: dict[str, str]) -> list[Pipeline]:
    if "pipeline" not in options:
        return script.pipelines
    if not 1 <= (number := _number(options, "pipeline", 1)) <= len(script.pipelines):
        raise Misuse(f"--pipeline must be from 1 to {len(script.pipelines)}")
    return [script.pipelines[number - 1]]


def _interpret(script: Script, options: dict[str, str], words: list[str]) -> int:
    """Become a shell that runs the script, and calls us for each of its pipelines."""
    passed = options | {"command": os.fsdecode(bytes_of(script.text))}
    if "records" in passed and os.path.exists(passed["records"]):
        passed["records"] = os.path.abspath(passed["records"])  # the script may change directory
    call = [*interpreter.command("uemfs"), "push"]
    call += [f"--{name}" if name in _FLAGS else f"--{name}={it}" for name, it in passed.items()]
    # In a variable, so that the script's lines keep their numbers in the shell's messages.
    os.environ["UEM_PUSH_CALL"] = shlex.join(call)
    shell = Shell(dict(os.environb))
    around = script.around(lambda number: f'uem_push --pipeline={number} -- "$@"')
    *command, text = shell.command(bytes_of(around))
    arrays = " ".join(sorted(set(_ARRAY.findall(script.text))))
    state = "shopt -po pipefail || :" + f"; declare -p {arrays} 2>/dev/null || :" * bool(arrays)
    passing = f"{_STATE}=$({state}) " if shell.bash else ""
    prologue = (
        "uem_push_call=$UEM_PUSH_CALL; unset UEM_PUSH_CALL; "
        f"""uem_push() {{ {passing}eval "$uem_push_call"' "$@"'; }}; set -a; """
    )
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], [*command, prologue.encode() + text, *map(os.fsencode, words)])


def _push(
    script: Script, pipeline: Pipeline, records: Records, options: dict[str, str], words: list[str]
) -> int:
    stages = script.stages(pipeline)
    check_syntax(stages)
    session = Session(find(options.get("addr")))
    stages, nodes, terms = fit(session, options.get("on", ""), stages)
    plan = PipelinePlan(stages, nodes)
    state = text_of(os.environ.pop(_STATE, "")).replace("set +o pipefail", "", 1).strip()
    functions = f"{state}\n" * bool(state) + script.functions(pipeline)
    arguments = list(map(text_of, words))
    order = PipelineSpec(stages, records, functions, arguments, text_of(own_directory()))
    if "explain" in options:
        heading = f"line {stages[0].line}: one job on {terms}, with a rank on each node"
        show("\n".join(map(printable, [heading, *graph(plan, records)])))
        return 0

    if "export" in options and not order.directory:
        raise Misuse("--export shows the current directory, and this one is in the cluster's tree")
    order.packed()  # one that is too large is refused before the wait
    detach = "detach" in options
    fed = not detach and not input_is_empty()
    waits = "now" not in options
    with await_turn(session, terms, _NAME) if waits else hold(session, "cloud", terms) as job:
        if not detach:
            job.ctl("transient")
        if "export" in options:
            job.ctl("export", own_directory())
        launch(session, job, plan, order, options.get("python"), fed)
        if detach:
            show(job.id)  # first, so that no job is left whose id nobody has
            job.detach()
            return 0
        attendant = AttachedJob(Ends(session, job, plan), _NAME)
        status = attendant.attend(fed)
        if attendant.info:
            _tell_why(attendant.info, plan)
        return status


def _tell_why(info: dict[str, str], plan: PipelinePlan) -> None:
    reason = info["reason"]
    if not reason or _OWN_FAILURE.fullmatch(reason):
        return
    if info["state"] != "timeout" and (blamed := re.match(r"rank (\d+) ", reason)):
        there = sorted({it.stage for it, rank in plan.rank_of.items() if rank == int(blamed[1])})
        names = ", ".join(f"stage {it + 1} ({plan.stages[it].title})" for it in there)
        reason += f"; it ran {names}" if names else ""
    complain(_NAME, reason)
