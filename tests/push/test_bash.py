"""`uem push` runs scripts and stages with bash."""

import os
import subprocess

C = {"LC_ALL": "C"}


def test_a_script_for_bash_does_what_it_does_there(cluster, tmp_path):
    script = """#!/bin/bash
        set -euo pipefail
        names=(a 'b | c')
        function twice { echo "$1$1"; }
        for ((i = 1; i < 2; i++)); do
            printf '%s\\n' "${names[@]}" $'it\\'s' |<[1] cat - <(twice {1..2}) >| sort
        done
        [[ a < b && x =~ (x|y) ]] && ((1 | 2 << 1)) && case a in a) echo a ;& b) echo b ;; esac
        ls /nowhere |& wc -l || echo failed
        sh -c 'echo said >&2; exit 3' &> log | cat <<< here || echo "$? $(< log)"
        (false | true) | cat || echo inner
    """
    local = subprocess.run(
        ["bash", "-c", script.replace("|<[1]", "|").replace(">|", "|")],
        cwd=tmp_path,
        env=os.environ | C,
        capture_output=True,
        text=True,
    )
    assert local.stdout.endswith("1\nfailed\nhere\n3 said\ninner\n")
    assert cluster.uem("push", "-c", script, input="", env=C, cwd=tmp_path).stdout == local.stdout


def test_the_options_of_a_first_line_are_obeyed(cluster):
    script = "#!/usr/bin/env -S bash -eo pipefail\necho a\nfalse | cat\necho b"
    done = cluster.uem("push", "-c", script, input="", status=1)
    assert done.stdout == "a\n"
