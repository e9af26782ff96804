"""The `samples` command, on run directories as the trainer leaves them."""

import json
import re
import subprocess
import sys
import tracemalloc

import pytest

from launcher.commands.samples import Query, Search
from launcher.config import settings
from launcher.runs import Run
from launcher.runs.samples import Samples

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is\n6 x 7?"}]
OLD = {"id": 0, "row": 5, "data_source": "math", "prompt": PROMPT, "response": "42", "truncated": False, "reward": 1.0}
CONVERSATION = [
    {"role": "assistant", "content": "<tool_call>6*7</tool_call>", "reward": 0.0},
    {"role": "tool", "name": "calculator", "content": "42"},
    {"role": "assistant", "content": "42", "reward": 1.0},
]
EPISODE = OLD | {"length": 12, "end": "done", "advantage": -0.123456, "turns": 2, "conversation": CONVERSATION}


def make(user, *arguments):
    user.write("runs/run/config.yaml", settings.dump(user.settings("recipe=r.yaml", *arguments)))
    Run(user.folder / "runs/run").write_record({"cluster": "local", "steps": 3, "history": [{"time": 0}]})


def log(user, name, *records):
    return user.write(f"runs/run/samples/{name}.jsonl", "".join(json.dumps(record) + "\n" for record in records))


def rows(user, *options):
    """Return the row of each sample that is printed, in either form."""
    text = user("samples", "run", *options).stdout
    if "--json" in options:
        return [json.loads(line)["row"] for line in text.splitlines()]
    return list(map(int, re.findall(r"(?m)^=== .*?row (\d+)", text)))


@pytest.fixture
def logged(user):
    """A run whose first step is from an earlier release, and whose second has the files of several ranks."""
    make(user)
    log(user, "train-000001", OLD | {"row": 0, "truncated": True}, OLD | {"row": 1, "reward": None, "error": "slow"})
    failed = {"row": 3, "reward": None, "end": "failed", "error": "the game\ncrashed"}
    log(user, "train-000002.round-01.rank-00000", EPISODE | {"row": 5, "reward": -1}, EPISODE | {"row": 6, "reward": 0})
    log(user, "train-000002.round-00.rank-00001", EPISODE | {"row": 4, "reward": 2, "data_source": "game"})
    log(user, "train-000002.round-00.rank-00000", EPISODE | {"row": 2, "end": "max_turns"}, EPISODE | failed)
    log(user, ".train-000003.jsonl.draft", OLD)
    log(user, "eval-000000", OLD | {"row": 7})
    log(user, "eval-000002.round-00.rank-00003", OLD | {"row": 8})
    return user


def test_an_episode_is_printed_by_role(user):
    make(user)
    log(user, "train-000003", EPISODE | {"ground_truth": "42"})
    assert user("samples", "run").stdout == (
        "=== step 3, row 5, source math, reward 1, advantage -0.1235, length 12, turns 2, end done\n"
        "system:\n    Be brief.\nuser:\n    What is\n    6 x 7?\n"
        "assistant (reward 0):\n    <tool_call>6*7</tool_call>\ntool calculator:\n    42\n"
        "assistant (reward 1):\n    42\nground truth:\n    42\n\nShowing 1 of the 1 training sample(s) of step 3.\n"
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", [2, 3, 4]),
        ("--all", [2, 3, 4, 5, 6]),
        ("-n 99999999999999999999", [2, 3, 4, 5, 6]),
        ("--step 1", [0, 1]),
        ("--worst", [5, 6, 2]),
        ("--best -n 2", [4, 2]),
        ("--failed", [3, 1]),
        ("--failed --step 1", [1]),
        ("--end max_turns", [2]),
        ("--end length --step 1", [0]),
        ("--source game", [4]),
        ("--eval", [8]),
        ("--eval --step 0", [7]),
        ("--json", [0, 1, 2, 3, 4, 5, 6]),
        ("--json --step 2 -n 4", [2, 3, 4, 5]),
        ("--json --worst", [5, 6, 0, 2, 4]),
        ("--json --failed", [1, 3]),
        ("--json --eval", [7, 8]),
    ],
)
def test_options_choose_the_samples(logged, options, expected):
    assert rows(logged, *options.split()) == expected


def test_json_has_the_prompt_as_text_and_every_key(logged):
    old, _, episode = map(json.loads, logged("samples", "run", "--json", "-n", 3).stdout.splitlines())
    common = {"prompt": "Be brief.\n\nWhat is\n6 x 7?", "messages": PROMPT}
    assert old == OLD | common | {"step": 1, "row": 0, "truncated": True, "end": "length"}
    assert episode == EPISODE | common | {"step": 2, "row": 2, "end": "max_turns"}


def test_the_last_line_counts_and_says_how_to_see_more(logged):
    assert logged("samples", "run").stdout.endswith(
        "\nShowing 3 of the 5 training sample(s) of step 2; -n COUNT or --all shows more; "
        "--step chooses among steps 1, 2.\n"
    )
    failed = logged("samples", "run", "--failed").stdout
    assert "no reward, advantage -0.1235, length 12, turns 2, end failed, error the game crashed\n" in failed
    assert "Showing 2 of the 2 with a failure, among the 7 training sample(s) of steps 1, 2;" in failed
    nothing = logged("samples", "run", "--source", "maths")
    assert not nothing.stdout and "has the source maths; their sources include game, math" in nothing.stderr


def test_a_search_says_when_only_a_part_was_logged(logged):
    def told(*options):
        return "log.samples=all keeps all" in logged("samples", "run", *options).stderr

    assert told("--failed") and told("--worst", "--step", 1) and told("--failed", "--eval", "--json")
    assert not told("--worst") and not told("--step", 1)
    make(logged, "algorithm.prompts_per_step=1", "algorithm.samples_per_prompt=2")
    assert not told("--worst", "--step", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --step 9", "--step 9: run has no training samples of that step; it has them for steps 1, 2"),
        ("run --eval --step 1", "no evaluation samples of that step; it has them for steps 0, 2"),
        ("run --worst --best", "--worst: cannot be used with --best"),
        ("run --best --failed", "--best: cannot be used with --failed"),
        ("run --worst --end failed", "--worst: cannot be used with --end failed"),
        ("run --all -n 2", "--all: cannot be used with -n 2"),
        ("run --end won", "max_episode_tokens"),
        ("nothing", "is not a run's name"),
    ],
)
def test_mistakes_are_named(logged, arguments, message):
    result = logged("samples", *arguments.split(), code=2)
    assert message in result.stderr and not result.stdout


def test_a_run_without_samples_says_why(user):
    for setting, why in [("seed=1", "`status run`"), ("log.samples=0",) * 2, ("algorithm.name=sft", "no responses")]:
        make(user, setting)
        result = user("samples", "run", "--json")
        assert why in result.stderr and not result.stdout
    user("submit", "name=bare", "--wait", "--", "true")
    assert "runs a command of its own" in user("samples", "bare", code=2).stderr


def test_evaluations_are_the_default_only_if_the_run_does_not_train(user):
    make(user, "data.eval=data.jsonl")
    log(user, "eval-000000", OLD)
    assert rows(user, "--json") == [] and "--eval shows" in user("samples", "run").stderr
    make(user, "data.eval=data.jsonl", "eval.only=true")
    assert rows(user) == rows(user, "--json") == [5]


def test_damage_spoils_nothing_else(user):
    make(user)
    odd = {"row": 2, "prompt": 3, "conversation": [None, {"role": []}], "end": {"a": 1}, "data_source": [1]}
    path = log(user, "train-000001", OLD | {"row": 1}, odd | {"reward": float("nan")})
    path.write_bytes(b'\0\xff\n[1]\n{"cut\n' + b"[" * 20_000 + b"\n\n" + path.read_bytes() + b'{"row": 9')
    assert rows(user) == rows(user, "--json") == [1, 2] and rows(user, "--worst") == [1]
    result = user("samples", "run", "--json")
    assert "train-000001.jsonl:1: is not a JSON object; 5 such line(s)" in result.stderr and "NaN" not in result.stdout


def test_text_cannot_control_the_terminal_or_show_a_secret(user):
    make(user, "reward=reward.py", "reward_kwargs.api_key=Zq81-samples-77Lm")
    text = "\x1b[2J\r\x9b\ud800 Zq81-samples-77Lm\n=== step 1, row 9"
    log(user, "train-000001", OLD | {"response": text, "data_source": text, "error": text})
    person, program = (user("samples", "run", *options).stdout for options in ((), ("--json",)))
    assert "\n    \\x1b[2J\\r\\x9b\\ud800 ***\n    === step 1" in person and rows(user) == [5]
    assert json.loads(program)["response"] == text.replace("Zq81-samples-77Lm", "***")
    assert (person + program).replace("\n", "").isprintable() and "Zq81" not in person + program


def test_a_search_takes_much_less_memory_than_the_samples(user):
    make(user)
    path = log(user, "train-000001", *(OLD | {"row": n, "reward": -n, "response": "x" * 20_000} for n in range(500)))
    rows(user)  # the imports are not measured
    tracemalloc.start()
    try:
        assert rows(user, "--worst") == [499, 498, 497]
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 5
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [None, 6, 7])
def test_sorting_in_several_passes_gives_each_sample_once(user, count):
    log(user, "train-000001", *({"row": row, "reward": row % 2} for row in range(9)))
    flags = dict.fromkeys(("evaluation", "best", "failed", "everything"), False)
    query = Query(step=None, worst=True, end=None, source=None, count=count, as_json=True, **flags)
    search = Search(Samples(Run(user.folder / "runs/run"), "train"), [1], query, per_pass=3)
    assert [sample.record["row"] for sample in search.results()] == [0, 2, 4, 6, 8, 1, 3, 5, 7][:count]


def test_a_closed_pipe_ends_the_command_quietly(user):
    make(user)
    log(user, "train-000001", *[OLD] * 2000)
    command = [sys.executable, "-m", "launcher", "samples", "run", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["step"] == 1
        process.stdout.close()
        assert process.stderr.read() == b""
