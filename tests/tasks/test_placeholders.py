"""A placeholder is the input wherever it stands in a script, and stays data. Real bash judges."""

import os
import random
import re
import shlex
import subprocess

import pytest

from uemfs.cli.map.template import Template
from uemfs.cli.parser import Misuse

ATTACK = "a[$(touch hit)]"
PIECES = [*" \t\n'\"\\$`*?&;|#(){}<>~!é", "$(touch hit)", "`touch hit`", ATTACK, "{}", "EOF", "-n"]
FUNCTIONS = {
    b"BASH_FUNC_next%%": b"() { echo $(($1 + 1))\n}",
    b"BASH_FUNC_say%%": b'() { echo "$1"; }',
}


def bash(script, directory):
    environment = {**os.environb, **FUNCTIONS}
    command = [b"bash", b"-c", b"--", os.fsencode(script)]
    return subprocess.run(command, capture_output=True, cwd=directory, env=environment, input=b"")


def run(command, inputs, directory, batch=1, **options):
    """The status and the output of the one task that they make."""
    words = map(os.fsencode, [command] if isinstance(command, str) else command)
    template = Template(list(words), batch, environment={**os.environb, **FUNCTIONS}, **options)
    (task,) = template.tasks([os.fsencode(it) for it in inputs], last=True)
    assert b"\n" not in task.line
    done = bash(task.line, directory)
    assert not (directory / "hit").exists()
    return done.returncode, os.fsdecode(done.stderr if done.returncode else done.stdout)


class Scripts:
    """Random scripts that print what `{}` is, among other things."""

    def __init__(self, seed):
        self._chance = random.Random(seed)

    def word(self, depth):
        plain = ["{}", "'{}'", '"{}"', "$'\\t{}\\''", "'\"$x {}'", '"it\'s \\"{}\\\\"', "\\'", "x#"]
        plain += ['"${no:-{}}"', '${no:-"{}"}', "${no-'} {}'}", "\"${no:-'{}'}\"", "$((1 << (2)))"]
        nested = [lambda it: f'"$( {it}\n)"', lambda it: f'"`{escaped(it, "`$")}\n`"']
        nested += [lambda it: f'"${{no:-$( {it}\n)}}"']
        return "".join(
            self._chance.choice(nested)(self.script(depth - 1))
            if depth and self._chance.random() < 0.2
            else self._chance.choice(plain)
            for _ in range(self._chance.randint(1, 3))
        )

    def script(self, depth):
        choose, end = self._chance.choice, f"E{depth}"
        if not depth or self._chance.random() < 0.2:
            word = self.word(depth)
            return choose(
                [
                    f"printf '<%s>' {word}",
                    f"x={word}; printf '<%s>' \"$x\"; x=",
                    f"for it in {word} 2; do printf '<%s>' \"$it\"; done",
                    f"cat <<< {word}.",
                    f"cat <<{end}\n'{{}}' \"{{}}\" \\$x ${{no:-{{}}}} $(printf %s. {{}})\n{end}\n:",
                    f"cat <<-'{end}'\n\t$x `{{}}` \\\\ it's {{}}\\n.\n\t{end}\n:",
                ]
            )
        inner = self.script(depth - 1)
        script = choose([shlex.quote(inner), '"{}"'.format(escaped(inner, '"`$'))])
        return choose(
            [
                f"{inner}\n{self.script(depth - 1)}",
                f"# it's {{}}\n{inner}",
                f"f{depth}() {{ {inner}\n}}; f{depth} other",
                f"function g{depth} {{ {inner}\n}}; export -f g{depth}; bash -c g{depth}",
                f"set -- a b; shift; {inner}",
                f"case x in y|z) ;; x) {inner}\n;; (*) esac",
                f"if [[ ( a < b ) && {{}} == {{}} ]]; then {inner}\nfi",
                f"( {inner}\n) | cat",
                f"cat <( {inner}\n)",
                f"bash -c {script} name other",
                f"env -i bash -o pipefail -c -- {script}",
                f"eval {script}",
                f"(trap {script} EXIT)",
                f"bash <<'{end}'\n{inner}\n{end}\n:",
                f"cat <<{end} | bash\n{escaped(inner, '`$')}\n{end}\n:",
                f"bash -s <<< {script}",
            ]
        )

    def input(self):
        return "".join(self._chance.choices(PIECES, k=self._chance.randint(1, 6)))


def escaped(text, letters):
    return re.sub(f"[\\\\{letters}]", r"\\\g<0>", text)


def test_any_input_comes_out_as_a_plain_word_in_its_place_would(tmp_path):
    for seed in range(int(os.environ.get("UEM_TEST_SEEDS", "150"))):
        scripts = Scripts(seed)
        script, text = scripts.script(3) + "; : {}", scripts.input()
        plain = bash(script.replace("{}", "PLAIN"), tmp_path)
        assert (plain.returncode, plain.stderr) == (0, b""), script
        expected = plain.stdout.decode().replace("PLAIN", text)
        command = ["bash", "-c", script] if seed % 3 else script
        assert run(command, [text], tmp_path) == (0, expected), (seed, script)


ARITHMETIC = {
    "echo $(({} + 1))": "3",
    'echo "$(( (1 + "{}") * 1 ))"': "3",
    "echo $[{} + 1]": "3",
    "((n = {} + 1)); echo $n": "3",
    "for ((i = {}; i < 3; i++)); do echo $i; done": "2",
    "let n={}+1 'm = {}'; echo $n$m": "32",
    "builtin let n={}; echo $n": "2",
    "a=(x y z); echo ${a[{}]} ${#a[{}]}": "z 1",
    "a[{} + 1]=x; echo ${!a[@]}": "3",
    "a=([{}]=x); echo ${!a[@]}": "2",
    "a=(x y z); unset 'a[{}]'; echo ${a[@]}": "x y",
    "printf -v 'a[{}]' x; echo ${!a[@]}": "2",
    "read -r a[{}] <<< x; echo ${!a[@]}": "2",
    "x=abcde; echo ${x:{}} ${x:1:{}}": "cde bc",
    'set -- a b c; echo "${@:{}}"': "b c",
    "time -p [[ {} -eq 2 ]] && echo yes": "yes",
    "[[ {} -eq 2 && 3 -gt '{}' ]] && echo yes": "yes",
    "declare -i n={}+1; echo $n": "3",
    "f() { local -i n; n={}+1; echo $n; }; f": "3",
    "OPTIND={}; echo $OPTIND": "2",
    "echo $((${no:-{}} + 1))": "3",
    "echo x{1..{}}": "x1 x2",
    "cat <<E\n$(({} + 1))\nE": "3",
    "echo `echo $(({} + 1))`": "3",
    "sh -c 'echo $(({} + 1))'": "3",
    'bash -c "echo $(({} + 1)) \\$(({} + 1))"': "3 3",
    "eval 'echo $(({} + 1))'": "3",
}


@pytest.mark.parametrize("script", ARITHMETIC)
def test_arithmetic_takes_only_integers(script, tmp_path):
    assert run(script, ["2"], tmp_path) == (0, ARITHMETIC[script] + "\n")
    for text in ATTACK, "PATH", "1+1", "1.5", str(1 << 63):
        status, said = run(script, [text], tmp_path)
        assert (status, repr(text) in said) == (2, True)


@pytest.mark.parametrize(("text", "sums"), [("010", "11 -5"), (" 08 ", "9 -3"), ("-3", "-2 8")])
def test_integers_are_decimal(text, sums, tmp_path):
    assert run("x=5; echo $(({}+1)) $((x-{}))", [text], tmp_path) == (0, f"{sums}\n")


@pytest.mark.parametrize(
    "command",
    [
        "n={}; echo $((n + 1))",
        "n={}; m=$n; [[ $m -gt 1 ]]",
        "f() { echo $(($1 + 1)); }; f {}",
        "for n in {}; do ((n)); done",
        "read n <<< {}; let n",
        "declare -i n; read n <<< {}",
        "echo $(($(echo {}) + 1))",
        "n={}; echo ${!n}",
        'n={}; a=(1); unset "$n"',
        "next {}",
        "f() { n={}; }; declare -i n; f",
        "m=n; n={}; echo $((m))",
        ["env", "n={}", "bash", "-c", "echo $((n))"],
        "echo >&{}",
        "a=(1); unset x{}",
        "[[ -v {} ]] || :",
        "test -v {} || :",
        "printf -v x{} 1",
        "declare x{}=1",
        'declare -a x="({})"',
        'bash -c "echo $(echo {})"',
        'c="echo {}"; eval "$c"',
        'f={}; g=${f%.txt}; sh -c "echo $g"',
        'for f in {}; do bash -c "echo $f"; done',
        'echo "echo {}" | bash',
        "timeout 9 flock lock -c 'echo {}'",
        "flock lock --command 'echo {}'",
        ["nice", "flock", "lock", "-c", "echo {}"],
        ["next"],
        ["let", "n={}"],
        ["bash", "-c", "echo $(($1 + 1))", "bash", "{}"],
    ],
    ids=str,
)
def test_an_input_is_not_run_by_way_of_a_variable_or_a_name(command, tmp_path):
    assert run(command, ["2"], tmp_path)[0] == 0
    assert run(command, [ATTACK], tmp_path)[0] == 2


@pytest.mark.parametrize(
    "command",
    [
        "i=1; i=$((i + 1)); echo {} $((i++)) >/dev/null; echo {}",
        'declare -A m; m[{}]={}; echo "${m[{}]}"',
        "[ {} -eq 1 ] 2>/dev/null || echo {}",
        'x=1{}2; x=${x#1}; [[ $x == {}2 && ${x%{}2} == "" ]] && echo "${x/2/}"',
        'a=(1 {}); echo "${a[1]}"',
        "sh -c 'echo \"$(echo {})\"'",
        "echo 'echo \"$2\"' >script; sh script -c {}",
        "find . -maxdepth 0 -exec true \\{} + && echo {}",
        'f={}; eval "echo \\"\\$f\\""',
        'f={}; bash -c "echo ${f@Q}"',
        'q=$(printf %q {}); eval "echo $q"',
        "export f={}; sh -c 'echo \"$f\"'",
        "nice flock lock echo {}",
        ["say"],
        ["eval", "echo", "{}"],
        ["X={}", "printenv", "X"],
    ],
    ids=str,
)
def test_elsewhere_any_input_will_do(command, tmp_path):
    assert run(command, [ATTACK], tmp_path) == (0, f"{ATTACK}\n")


def test_a_file_is_named_as_it_is_where_only_its_content_is_a_number(tmp_path):
    (tmp_path / "it's $(x)").write_text("1\n2\n")
    assert run("echo $(($(wc -l < {}) + 1))", ["it's $(x)"], tmp_path) == (0, "3\n")


def test_a_batch_repeats_arguments_and_is_refused_where_one_input_fits(tmp_path):
    script = "printf '<%s>' in/{}.c; x={}; echo \"$x\""
    assert run(script, ["a b", "c"], tmp_path, 2) == (0, "<in/a b.c><in/c.c>a b c\n")
    for script in b"echo > {}.out", b"echo $(({}))":
        with pytest.raises(Misuse, match="one input"):
            Template([script], 2)


@pytest.mark.parametrize(
    ("command", "colsep", "text", "printed"),
    [
        ("echo {2} {1/.} {-1}", rb"\t", "d/a.c\tb c", "b c a b c"),
        (["echo", "{2}-{1}"], b"|", "a | b", "b-a"),
        (["printf", "<%s>\n"], b",", 'a, "b,c",', "<a>\n<b,c>\n<>"),
        ("echo $(({1} * {2}))", b" +", "  6   07", "42"),
        ("set -- x; echo {1} | grep -E 'a{{2}}'; echo ${1}${#}", b",", "aa,b", "aa\nx1"),
    ],
)
def test_columns(command, colsep, text, printed, tmp_path):
    assert run(command, [text], tmp_path, colsep=colsep) == (0, f"{printed}\n")


def test_a_row_that_lacks_a_column_fails_and_an_empty_one_is_passed_over(tmp_path):
    status, said = run(["echo", "{3}"], [",,", "a,b"], tmp_path, colsep=b",")
    assert (status, "no column for {3}" in said) == (2, True)


@pytest.mark.parametrize(
    "spelling", ["{1}", "{2/.}", "{-1}", "{0}", "{= s/a/b/ =}", "{..}", "{##}"]
)
def test_what_is_not_filled_in_is_refused_and_has_a_way_through(spelling, tmp_path):
    with pytest.raises(Misuse, match=re.escape(f"write {{{spelling}}}")):
        Template([b"echo", b"a" + spelling.encode()], 1)
    assert run(["echo", f"a{{{spelling}}}", "{1,2}"], ["x"], tmp_path) == (
        0,
        f"a{spelling} {{1,2}} x\n",
    )
