"""Placeholders give their values as data, and leave all else alone. Real shells say so."""

import shutil
import subprocess

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import placeholders
from tests.jobs.rig import Rig, variables

ITEM = """a  b'c"d $(echo run) `echo run` * \\n ; {index}"""
VALUES = {"index": "7", "item": ITEM, "lr": "0.1", "none": ""}
SHELLS = list(filter(None, map(shutil.which, ("sh", "bash"))))


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("{index}-{lr}", "7-0.1"),
        ("${index} ${item:-x} ${#item} $${lr}", "${index} ${item:-x} ${#item} $${lr}"),
        ("${x:-{index}}", "${x:-7}"),
        ("{{index}} {index} {{lr}}", "{index} 7 {lr}"),
        ('{"a":{"b":{index}}}', '{"a":{"b":7}}'),
        ("{{.Name}} {{print}} {other} {a,b} {1..3} {}",) * 2,
        ("{item}", ITEM),
    ],
)
def test_in_an_argument(word, filled):
    assert placeholders.fill_word(word, VALUES) == filled


@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("""printf '[%s]' {item} "{item}" '{item}' x{none} {none}""", "[@][@][@][x][]"),
        ('''printf '[%s]' "$(printf %s {item})" "`printf %s '{item}'`"''', "[@][@]"),
        ('''printf '[%s]' ${u:-{item}} "${u:-{item}}" "${u:-'{item}'}"''', "[@][@]['@']"),
        ("echo $(( {index} * (2 + {index}) )) '{index}'", "63 7\n"),
        ('''printf %s "$(( {index} + 1 ))'{item}'"''', "8'@'"),
        (
            "cat <<EOF\n'{item}' \"{item}\" $((1 + {index}))\nEOF\nprintf %s '{item}'",
            "'@' \"@\" 8\n@",
        ),
        ("cat <<-EOF\n\tit's {item}\n\tEOF\nprintf %s {item}", "it's @\n@"),
        (
            "cat <<'EOF'\n$HOME `x` \\n ${item} {item}\nEOF\necho {lr}",
            "$HOME `x` \\n ${item} @\n0.1\n",
        ),
        ('cat <<"A" - /dev/fd/3 3<<B\n$x {{index}}\nA\n{lr}\nB', "$x {index}\n0.1\n"),
        ("# it's a comment\nprintf %s {item} # don't\nprintf %s '{lr}'", "@0.1"),
        ('''printf %s "$(case {lr} in 0.1) printf %s '{item}';; esac)'{lr}'"''', "@'0.1'"),
        (
            """item=own; printf '[%s]' ${item} "${item}" '${item}' \\${item}""",
            "[own][own][${item}][${item}]",
        ),
        ("printf '[%s]' {{index}} '{{item}}' \\{index}", "[{index}][{item}][{index}]"),
        ("""f={item}.txt; printf %s "${f#{item}}" ${#f}""", f".txt{len(ITEM) + 4}"),
        ("{ printf %s {item}; }; (printf %s '{lr}')", "@0.1"),
    ],
)
def test_in_a_shell_command(shell, script, printed):
    command = placeholders.shell_command(script, tuple(VALUES))
    given = {name: VALUES[key] for key, name in command.variables.items()}
    done = subprocess.run(
        [shell, "-c", command.text], env=given, capture_output=True, text=True, check=False
    )
    assert (done.stdout, done.stderr) == (printed.replace("@", ITEM), "")


@pytest.fixture
def rig():
    return Rig("cpus:4;mem:4096", "cpus:4;mem:4096")


def test_output_patterns_are_filled_for_each_attempt(rig):
    rig.submit(
        name="a/b",
        array="7",
        retries=1,
        output="/l/{{x}}/{name}-{job}-{index}.{attempt}",
        results="/r/{job}",
    )
    rig.exit("1.7.1", 1)
    job, attempt = rig.launched()[1].job, rig.task(1, 7).attempts[1]
    paths = ("/l/{x}/a_b-1-7.2", "/l/{x}/a_b-1-7.2", "/r/1/7")
    assert (job.stdout_path, job.stderr_path, job.results_path) == paths
    assert (attempt.stdout_path, attempt.stderr_path, attempt.results_path) == paths


def test_the_whole_environment_is_beneath_runrigs_own_and_keeps_paths_out_of_images(rig):
    mine = {"TOKEN": "x", "PATH": "/p", "OMP_NUM_THREADS": "99", "TMPDIR": "/t", "RUNRIG_JOB": "0"}
    rig.submit(env_all=mine)
    rig.submit(env_all=mine, image="alpine")
    plain, image = (variables(rig.launched(job)[0]) for job in (1, 2))
    assert [plain[name] for name in mine] == ["x", "/p", "1", "tmp", "1"]
    assert image["TOKEN"] == "x" and "PATH" not in image


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"command": "echo $(({item} + 1))", "each": ["1", "a[$(x)]"]}, "must be whole numbers"),
        ({"command": ["x", "{item}" * 9000], "each": ["x" * 60_000]}, "too long with its placeh"),
        ({"command": "".join(f"cat <<E{n}\n$(" for n in range(30))}, "nested at most 20 deep"),
        ({"array": "1-2", "output": "/logs/{job}"}, "needs {index}"),
        ({"nodes": 2, "error": "/logs/{index}/../e"}, "needs {index}"),
        ({"output": "/logs/{jobs}"}, "{jobs} is none of {job}"),
        ({"results": "kept"}, "absolute path"),
        ({"notice": "USR1@5m", "time": "5m"}, "before the task has run"),
        ({"notice": "USR1@5m"}, "give time too"),
        ({"notice": "USR1@5", "time": "5m"}, "notice 'USR1@5'"),
        ({"service": True, "no_requeue": True}, "always restarts"),
        ({"stdin": True, "retries": 1}, "only once"),
        ({"on": {"a": "x" * 5000}}, "4 KiB"),
    ],
)
def test_what_could_not_run_as_meant_is_refused(rig, spec, message):
    with pytest.raises(Refusal) as refusal:
        rig.submit(**spec)
    assert message in str(refusal.value)


def test_retry_refuses_options_that_no_task_would_get(rig):
    job = rig.submit(array="1-2", time="1m")
    with pytest.raises(Refusal, match="a running task keeps its options"):
        rig.retry(job, time="1h")
    rig.exit("1.1.1", 1)
    with pytest.raises(Refusal, match=r"task 1\.2 is running"):
        rig.retry("1.2", time="1h")
    assert rig.job(job).time_seconds == 60
    rig.retry(job, time="1h")
    rig.finish(job)
    with pytest.raises(Refusal, match="has succeeded"):
        rig.retry(job, mem="1G")
