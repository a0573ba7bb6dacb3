"""Which operators are ours, and which stay the shell's."""

import subprocess

import pytest

from uemfs.push.plan import PipelinePlan, widened
from uemfs.push.script import Script, decoded


def read(text):
    """Each pipeline, as joint, width and command in turn."""
    script = Script(text)
    return [
        [
            f"{stage.operator}{stage.width or ''} {stage.command}"
            for stage in script.stages(pipeline)
        ]
        for pipeline in script.pipelines
    ]


@pytest.mark.parametrize(
    "text, stages",
    [
        ("a|b|<c>|<d>|e", ["| a", "| b", "|< c", ">|< d", ">| e"]),
        ("a |<[3]b >|< [ 12 ] c >| d", ["| a", "|<3 b", ">|<12 c", ">| d"]),
        ("a |< [ -f x ] >| b", ["| a", "|< [ -f x ]", ">| b"]),
        ("|<[2] a >|", ["| cat", "|<2 a", ">| cat"]),
        ("#!/bin/x\n\na |  # it's | odd\n\n b \\\n c\n  |< d;\n", ["| a", "| b \\\n c", "|< d"]),
        ("a |< b || c >| d", ["| a", "|< b || c", ">| d"]),
        ("a |< cd x && b | c; e >|< d", ["| a", "|< cd x && b | c; e", ">|< d"]),
        (
            "a <<E |< b <<-'F'\n1 | 2\nE\n\t(\n\tF\n",
            ["| a <<E\n1 | 2\nE\n", "|< b <<-'F'\n\t(\n\tF\n"],
        ),
        ("a; b && c\nd", ["| a; b && c\nd"]),
    ],
)
def test_stages(text, stages):
    assert read(text) == [stages]
    assert Script(text).is_one_pipeline


@pytest.mark.parametrize(
    "command",
    [
        """grep 'a|b' "c|<d" e\\|f '"' "'" "\\"|" x#y""",
        'echo $(a | b) `c | d` "$(e ")" | f)" ${x:-|} "${x:-"|"}" $((1 | (2 << 3))) $ $#',
        "(a | b || c >| file) 2>&1 <in >>out",
        "{ a | b; } >&2",
        "while read a; do echo done | b; done <in",
        "for do in if; do if a | b; then c; elif ! d; then e; else f; fi; done",
        "for x do a | b; done",
        "case $x in a|b) c | d;; (e) ;; *) f\nesac",
        "echo $(case x in a) b;; esac) } fi",
        "echo naïve \udcff",
    ],
)
def test_a_command_stays_whole(command):
    assert read(f"a |< {command} >| z") == [["| a", f"|< {command}", ">| z"]]


def test_the_rest_of_a_script_keeps_its_meaning_and_its_lines():
    text = (
        "f() { a | b; }\n"
        "false || ! a <<E |\n1\nE\n b <<F && echo no\n2\nF\n"
        "for x in 1 2; do echo $(a |<[2] b) | cat; done\n"
        "no-such-program"
    )
    script = Script(text)
    assert not script.is_one_pipeline
    assert script.functions(script.pipelines[0]) == "f() { a | b; }\n"
    assert read(text)[0] == ["| a <<E\n1\nE\n", "| b <<F\n2\nF\n"]
    around = script.around(lambda number: f"echo pipeline {number}")
    done = subprocess.run(["sh", "-c", around], capture_output=True, text=True)
    assert done.stdout == "pipeline 1\npipeline 2\npipeline 2\n"
    assert " 9: " in done.stderr


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "line 1: there is no command"),
        ("# only\n", "line 1: there is no command"),
        ("a\nb |<\n", "line 2: no command after `|<`"),
        ("a | | b", "line 1: no command after `|`"),
        ("| a", "line 1: no command before `|`"),
        ("a |<[0] b", "line 1: `|<[0]`: a stage may have from 1 to 500 members"),
        ("a |\nb >|<[x] c", "line 2: `>|<[x]`: a stage may have"),
        ("a |<[-1] b", "a stage may have"),
        ("a |<[] b", "a stage may have"),
        ("a |<[2 b", "`|<[2` has no `]`"),
        ("a |<[$UNSET] b", "(it is '' here)"),
        ("a |\nb 'c\n", "line 2: the quote ' is never closed"),
        ('a | b "c', 'line 1: `"` is never closed'),
        ("a | if b; then c", "line 1: `if` has no `fi`"),
        ("#!/usr/bin/env zsh\na | b", "line 1: a script is run by bash, not zsh"),
        ("a | [[ b", "line 1: `[[` has no `]]`"),
        ("a | b)", "line 1: `)` is out of place"),
        ("a | diff (b) c", "line 1: `(` is out of place"),
        ("a <<E | b\n1\n", "line 1: no line `E` ends this here-document"),
        ("a | (\nb |< c)", "line 2: a stage cannot hold a fan-out"),
        ("(" * 5000, "may nest 64 deep"),
    ],
    ids=lambda text: text[:20],
)
def test_faults_are_named_with_their_line(text, message):
    with pytest.raises(ValueError) as caught:
        read(text)
    assert message in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_script_is_read_however_it_was_saved(encoding, newline):
    text = "echo é \\\n x |\n cat\n"
    assert decoded(text.replace("\n", newline).encode(encoding)) == text


def test_members_are_dealt_over_the_ranks_and_stay_with_their_feeders():
    script = Script("a |<[3] b | c >|<[2] d")
    plan = PipelinePlan(widened(script.stages(script.pipelines[0]), 9), ranks=3)
    assert [[plan.rank_of[it] for it in plan.members(stage)] for stage in range(5)] == [
        [0],
        [0, 1, 2],
        [0, 1, 2],
        [1, 2],
        [0],
    ]
    assert len(plan.links) == 3 + 3 + 6 + 2 + 3  # the last are back links
    ends = [
        (plan.rank_of[member], descriptor)
        for link in plan.links
        for member, descriptor in ((link.sender, link.from_fd), (link.receiver, link.to_fd))
        if descriptor
    ]
    assert len(set(ends)) == len(ends) == 2 * (2 + 4 + 2 + 2)
