"""`uem push`: a pipeline, or a script with pipelines, spread over the cluster."""

import os
import re
import shlex
import signal

from uemfs import interpreter
from uemfs.cli.attached import AttachedJob, input_is_empty
from uemfs.cli.options import ADDR, EXPORT, NOW, on, verb_lines
from uemfs.cli.parser import MISUSED, Misuse, Option, Options, UemCommand, whole
from uemfs.cli.run import wait_for_nodes
from uemfs.cli.streams import complain, printable, show
from uemfs.client.address import find
from uemfs.client.caller import own_directory
from uemfs.client.job import hold
from uemfs.client.session import Session
from uemfs.node.shepherd.engine.shell import Shell
from uemfs.push.explain import graph
from uemfs.push.launch import PipelineJob, check_records, check_syntax, launch, record_module
from uemfs.push.plan import PipelinePlan
from uemfs.push.records import Records
from uemfs.push.script import MAX_SCRIPT_BYTES, Pipeline, Script, decoded
from uemfs.push.shell import ScriptError
from uemfs.push.sizing import fit
from uemfs.push.spec import PipelineSpec, bytes_of, text_of

_NAME = "uem push"
_STATE = "UEM_PUSH_STATE"  # commands that give a stage what bash cannot export
_ARRAY = re.compile(r"\b([A-Za-z_]\w*)(?:\[|=\()", re.ASCII)
_OWN_FAILURE = re.compile(r"(rank \d+ on \S+: )?exited with status \d+")  # the stage has been named
_NUMBER = whole(0, 999_999_999)


def _delimiter_as_for_sort(words: list[str]) -> list[str]:
    """There `-t=` makes `=` the delimiter."""
    count = [*words, "--"].index("--")
    return ["-t==" if word == "-t=" else word for word in words[:count]] + words[count:]


@UemCommand(
    "push [SCRIPT] [ARG...]",
    "Run a pipeline on the cluster, its data going from node to node. Stages are shell\n"
    "commands, joined by\n"
    "  |             a pipe\n"
    "  |<   |<[N]    fan-out: deal the records to N copies of the next stage\n"
    "  >|<  >|<[N]   the hash pipe: likewise, but equal keys go to the same copy\n"
    "  >|            fan-in: gather the copies' records into one stream\n"
    "In a script, all that is not a pipeline runs here. ARGs are its $1, $2 and so on.",
    [
        Option("-c, --command TEXT", "the pipeline or script, in place of a file"),
        on("the nodes, such as os=mos or num=4/cpus=2 (default: what it needs)"),
        NOW,
        EXPORT,
        Option("--explain", "print the graph and run nothing"),
        Option("-d, --detach", "print the job's id and leave it running, with no input"),
        Option("-0, --null", "records end with NUL, not with a newline"),
        Option(
            "-k, --key FIELD",
            "hash this field (default: 1); 0 is the whole record",
            _NUMBER,
            default=1,
        ),
        Option("-t, --delimiter TEXT", "what separates fields (default: blanks)"),
        Option(
            "--records MODULE", "a Python file, or an installed name, that cuts, keys or merges"
        ),
        Option("--pipeline N", "take only the script's Nth pipeline", _NUMBER),
        Option("--python PATH", "a Python on the nodes that has uemfs (default: their daemons')"),
        ADDR,
    ],
    """uem push -c 'cat *.txt |< tr -cs A-Za-z "\\n" >|< sort | uniq -c >| sort -rn | head'""",
    rewrite=_delimiter_as_for_sort,
).does
def push(options: Options, *operands: str) -> int:
    if options.command is None and not operands:
        raise Misuse("give -c 'PIPELINE', or a script file")
    if options.export and options.detach:
        raise Misuse("--export lasts only while this command runs, so it cannot --detach")
    path, *arguments = operands if options.command is None else ("", *operands)
    try:
        records = _records(options)
        script = Script(decoded(_read(path) if path else os.fsencode(options.command or "")))
        chosen = _chosen(script, options.pipeline)
        words = [path or "push", *arguments]
        if options.explain or options.pipeline or script.is_one_pipeline:
            return max([_push(script, it, records, options, words) for it in chosen])
        if options.detach and len(chosen) > 1:
            cause = f"--detach takes one pipeline, and the script has {len(chosen)}"
            raise Misuse(f"{cause}: choose with --pipeline N")
        return _interpret(script, options, words)
    except ValueError as error:
        complain(_NAME, f"{path}: {error}" if path and type(error) is ScriptError else str(error))
        return MISUSED


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            return file.read(MAX_SCRIPT_BYTES + 1)
    except OSError:
        if "|" in path:
            raise Misuse(f"there is no file {path!r}; put -c before a pipeline") from None
        raise


def _records(options: Options) -> Records:
    delimiter = options.delimiter
    if delimiter == "":
        raise Misuse("--delimiter must not be empty")
    records = Records(
        null=options.null,
        field=options.key,
        delimiter="\t" if delimiter == r"\t" else delimiter and text_of(delimiter),
    )
    if options.records is not None:
        module, source = record_module(options.records)
        check_records(records := records._replace(module=module, source=source))
    return records


def _chosen(script: Script, number: int | None) -> list[Pipeline]:
    if number is None:
        return script.pipelines
    if not 1 <= number <= len(script.pipelines):
        raise Misuse(f"--pipeline must be from 1 to {len(script.pipelines)}")
    return [script.pipelines[number - 1]]


def _interpret(script: Script, options: Options, words: list[str]) -> int:
    """Become a shell that runs the script, and calls us for each of its pipelines."""
    options.command = os.fsdecode(bytes_of(script.text))
    if options.records and os.path.exists(options.records):
        options.records = os.path.abspath(options.records)  # the script may change directory
    call = [*interpreter.command("uemfs"), "push"]
    call += ["--" + "=".join(line) for line in verb_lines(options, push.options)]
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
    script: Script, pipeline: Pipeline, records: Records, options: Options, words: list[str]
) -> int:
    stages = script.stages(pipeline)
    check_syntax(stages)
    session = Session(find(options.addr))
    stages, nodes, terms = fit(session, options.on, stages)
    plan = PipelinePlan(stages, nodes)
    state = text_of(os.environ.pop(_STATE, "")).replace("set +o pipefail", "", 1).strip()
    functions = f"{state}\n" * bool(state) + script.functions(pipeline)
    arguments = list(map(text_of, words))
    spec = PipelineSpec(stages, records, functions, arguments, text_of(own_directory()))
    if options.explain:
        heading = f"line {stages[0].line}: one job on {terms}, with a rank on each node"
        show("\n".join(map(printable, [heading, *graph(plan, records)])))
        return 0

    if options.export and not spec.directory:
        raise Misuse("--export shows the current directory, and this one is in the cluster's tree")
    spec.packed()  # one that is too large is refused before the wait
    detach = options.detach
    has_input = not detach and not input_is_empty()
    waits = not options.now
    with wait_for_nodes(session, terms, _NAME) if waits else hold(session, "cloud", terms) as job:
        if not detach:
            job.ctl("transient")
        if options.export:
            job.ctl("export", own_directory())
        launch(session, job, plan, spec, options.python, has_input)
        if detach:
            show(job.id)  # first, so that no job is left whose id nobody has
            job.detach()
            return 0
        attached = AttachedJob(PipelineJob(session, job, plan), _NAME)
        status = attached.run(has_input)
        if attached.info:
            _report_reason(attached.info, plan)
        return status


def _report_reason(info: dict[str, str], plan: PipelinePlan) -> None:
    reason = info["reason"]
    if not reason or _OWN_FAILURE.fullmatch(reason):
        return
    if info["state"] != "timeout" and (blamed := re.match(r"rank (\d+) ", reason)):
        there = sorted({it.stage for it, rank in plan.rank_of.items() if rank == int(blamed[1])})
        names = ", ".join(f"stage {it + 1} ({plan.stages[it].title})" for it in there)
        reason += f"; it ran {names}" if names else ""
    complain(_NAME, reason)
