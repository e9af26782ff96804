"""The tool that runs the policy's Python in Apptainer. Each guard is tried on files and servers of the test's own."""

import contextlib
import json
import os
import select
import socket

import psutil
import pytest

from tests.support import apptainer, games, tiny
from tests.support.cluster import User, causes
from tests.support.environments import begin, fault_of, row, running, use
from tests.support.examples import RECIPES, SMALL, trained
from trainer.environments.protocol import ToolCall
from trainer.rewards.faults import Cause

pytestmark = pytest.mark.full
TOOL = f"{RECIPES}/tools/python_in_apptainer.py:Interpreter"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    if not apptainer.environment():
        pytest.skip("needs apptainer on PATH or in .tools/apptainer/bin; see docs/architecture.md")
    return apptainer.build_python_image(tmp_path_factory.mktemp("image"))


@pytest.fixture
def interpreter(images, monkeypatch):
    """Returns a function that begins an episode, and returns a function that runs code in it."""
    monkeypatch.setenv("PATH", apptainer.environment()["PATH"])
    with contextlib.ExitStack() as stack:

        def start(image=images[0], **limits):
            pool = stack.enter_context(
                running(environment=TOOL, environment_kwargs={"image": str(image)} | limits, reward="math")
            )
            episode = begin(pool)
            return lambda code: use(episode, "python", code=code)

        yield start


@pytest.mark.parametrize("kind", ["folder", "sif"])
def test_the_code_is_only_text_and_its_mistakes_are_shown(interpreter, images, tmp_path, kind):
    if kind == "sif" and not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs FUSE")
    python = interpreter(images[kind == "sif"])
    text = f"'; touch {tmp_path}/a; $(touch {tmp_path}/b) `touch {tmp_path}/c` \" é"
    assert python(f"print({text!r})") == text + "\n" and not list(tmp_path.iterdir())
    assert python("#" * 300_000 + "\nprint(6 * 7)") == "42\n"
    assert python("x = 1") == "[The program printed nothing.]"
    assert python("print(x)").endswith("line 1, in <module>\nNameError: name 'x' is not defined\n")
    assert "SyntaxError" in python("print(") and "SyntaxError" in python("\0")
    assert python("raise SystemExit(255)") == "[The program ended with status 255.]"
    assert "Service Unavailable" in python("raise ConnectionError('503 Service Unavailable')")
    assert "must be text" in python(7)


def test_an_episode_that_is_played_again_prints_the_same(interpreter):
    code = "import random; print(random.random(), set('abcdefgh'))"
    assert interpreter()(code) == interpreter()(code)


def test_it_reaches_no_server_of_the_node(interpreter):
    abstract = f"\0slurm-rl-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(abstract)
        local.listen()
        python = interpreter()
        assert "ConnectionRefusedError" in python(f"import socket; socket.create_connection({server.getsockname()})")
        assert "ConnectionRefusedError" in python(f"import socket; socket.socket(socket.AF_UNIX).connect({abstract!r})")
        assert python("import socket; print(socket.if_nameindex())") == "[(1, 'lo')]\n"
        assert not select.select([server, local], [], [], 0)[0]


def test_it_sees_no_file_variable_or_process_of_the_node(interpreter, tmp_path, monkeypatch):
    folders = [tmp_path / name for name in ("home", "run", "working", "bound")]
    for folder in folders:
        folder.mkdir()
        (folder / "private").write_text("private")
    home, run, working, bound = map(str, folders)
    variables = {"HOME": home, "RL_RUN_DIR": run, "APPTAINER_BIND": f"{bound}:/tmp", "APPTAINERENV_A": "private"}
    for name, value in (variables | {"HF_TOKEN": "private"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(working)
    python = interpreter()
    assert (
        python(f"import os; print(os.listdir('/tmp'), any(map(os.path.exists, {[home, run, working, bound]})))")
        == "[] False\n"
    )
    shown = python("import os; print(dict(os.environ))")
    assert "PYTHONHASHSEED" in shown and "private" not in shown and str(tmp_path) not in shown
    assert python("import os; print([name for name in os.listdir('/proc') if name.isdigit()])") == "['1']\n"
    mounts = python("print(*{line.split()[1].split('/')[1] for line in open('/proc/self/mounts')})")
    assert set(mounts.split()) <= {"", "dev", "proc", "etc"}


@pytest.mark.parametrize("rest", ["while True: pass", "os.setsid(); os.close(1); os.close(2); time.sleep(600)"])
def test_a_program_that_does_not_end_is_killed(interpreter, images, rest):
    python = interpreter(seconds=2)
    assert python(f"import os, time; print('begun')\n{rest}") == "begun\n\n[The program was stopped after 2 s.]"
    below = [each for each in psutil.Process().children(recursive=True) if each.status() != psutil.STATUS_ZOMBIE]
    assert not [each for each in below if "the limits are in force" in " ".join(each.cmdline())]
    assert python("print(1)") == "1\n"


def test_memory_output_processes_and_files_are_limited(interpreter):
    python = interpreter(memory_mib=200, output_bytes=400)
    assert python("print(len(bytearray(50 << 20)) >> 20)") == "50\n"
    assert python("bytearray(250 << 20)").endswith("MemoryError\n")
    assert "not allowed to raise" in python("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
    endless = python("while True: print('a', end='')")
    assert endless == "a" * 400 + "\n[The program was stopped, because it printed more than 400 bytes.]"
    assert "BlockingIOError" in python("import os; os.fork()")
    assert "can't start new thread" in python("import _thread; _thread.start_new_thread(int, ())")
    assert "Read-only file system" in python("open('/tmp/a', 'w')")
    assert "File too large" in python("open('/dev/shm/a', 'wb', 0).write(b'a')")
    assert "File too large" in python("import os; os.write(os.memfd_create('a'), b'a')")


def test_a_wrong_set_up_is_a_fault_and_no_observation(images, tmp_path, monkeypatch):
    def fault(**kwargs):
        with running(environment=TOOL, environment_kwargs=kwargs, reward="math") as pool:
            return fault_of(pool.open(row(), 0).reset())

    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apptainer is not on the node's PATH" in fault(image=str(images[0]))
    monkeypatch.undo()
    monkeypatch.setenv("PATH", apptainer.environment()["PATH"])
    assert f"environment_kwargs.image={tmp_path}/none: does not exist" in fault(image=f"{tmp_path}/none")
    assert "cannot run python3" in fault(image=str(apptainer.build_image(tmp_path)))
    assert "environment_kwargs.seconds=0" in fault(image=str(images[0]), seconds=0)

    (link := tmp_path / "link").symlink_to(images[0])
    with running(environment=TOOL, environment_kwargs={"image": str(link)}, reward="math") as pool:
        episode = begin(pool)
        link.unlink()
        gone = fault_of(episode.step("", [ToolCall("python", {"code": "print(1)"})]))
        assert "the container did not start" in gone and gone.cause is Cause.UNKNOWN


def test_the_recipe_trains_and_a_missing_image_ends_it_as_the_users_error(images, tmp_path):
    calls = [json.dumps({"name": "python", "arguments": {"code": f"print({n} * 111)"}}) for n in range(1, 10)]
    model = games.make_calling_model(tmp_path / "model", [f"<tool_call>{call}</tool_call>" for call in calls])
    rows = tiny.make_data(tmp_path / "rows.jsonl", [{"prompt": f"{n}?", "answer": str(n)} for n in range(4)])
    user = User(tmp_path)
    user.env["PATH"] = apptainer.environment()["PATH"]
    settings = [
        "recipe=qwen3-4b-python",
        *SMALL,
        f"model.path={model}",
        f"data.train={rows}",
        "rollout.stop=</tool_call>",
    ]
    episodes = trained(user, *settings, f"environment_kwargs.image={images[0]}")
    results = {each["content"] for episode in episodes for each in episode["conversation"] if each["role"] == "tool"}
    assert len(results) > 1 and results <= {f"{n * 111}\n" for n in range(1, 10)}

    user("submit", *settings, f"environment_kwargs.image={tmp_path}/none", "name=wrong", "--wait", code=1)
    said = user("status", "wrong").stdout
    assert causes(user.find("wrong").status()) == ["user_error"] and "none: does not exist" in " ".join(said.split())
