"""What the users of Slurm and other schedulers ask for out of habit, and our term for it."""

_WORDS = {
    "num=": "nodes nnodes numnodes n ntasks np select",
    "cpus=": "c cores ncpus ppn threads cpuspertask ntaskspernode",
    "cpus=all": "exclusive",
    "mem=": "memory ram mempercpu",
    "gpus=": "gres ngpus gpuspernode",
    "time=": "t walltime timelimit runtime",
    "queue=": "p partition qos",
    "name=": "w node nodelist host hostname",
    "after=": "dependency depend",
}
_TERMS = {
    word: term for term, words in _WORDS.items() for word in [term.rstrip("="), *words.split()]
}


def term_for(word: str) -> str:
    """Like "num=" for `nodes`, `-N` or `--num`; empty if it is no known habit."""
    return _TERMS.get(word.lower().replace("-", "").replace("_", ""), "")
