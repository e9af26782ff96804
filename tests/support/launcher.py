"""The `user` fixture that runs the launcher without Slurm, and constants that several test modules share."""

import json
import os
import socket
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from launcher.cli import main
from launcher.config import overrides, paths, settings
from tests.support import tiny, tiny_vision
from tests.support.cluster import User

# A command that writes metrics as the trainer does.
REPORTER = Path(__file__).with_name("reporter.sh")
# The line of slurm.conf for a cluster without sacct.
NO_ACCOUNTING = "AccountingStorageType=accounting_storage/none"
# The full-size recipes.
LIBRARY = [
    name
    for name in paths.names("recipes")
    if name not in ("grpo", "openmath", "quickstart") and not name.startswith("small-")
]


class InProcessUser(User):
    """A user who runs the launcher in the test's own process, which is quicker than a subprocess."""

    def __call__(self, *arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output + self.logs()
        return result

    def script(self, *arguments):
        """Return the batch script that a dry run prints."""
        return self("submit", "--dry-run", *arguments).stdout

    def refused(self, *arguments):
        """Return the error of a real submission, after checking that it left nothing behind."""
        result = self("submit", *arguments, code=2)
        assert not list(self.folder.glob("runs/*")) and not result.stdout
        return result.stderr

    def settings(self, *arguments):
        return settings.compose(overrides.from_arguments(arguments))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return path


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A user in a folder with a recipe `r.yaml`, its data, and the parts of a model that the launcher reads."""
    user = InProcessUser(tmp_path)
    for name in os.environ.keys() - user.env.keys():
        monkeypatch.delenv(name)
    for name, value in user.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    # No test here may reach a Slurm that this machine happens to have.
    user.on_path("sbatch", "[[ $* == *--version ]]")
    for name in ("sinfo", "squeue", "sacct", "scancel", "scontrol"):
        user.on_path(name, "exit 1")
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), 64)
    shape = {"num_attention_heads": 4, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    user.write("model/config.json", json.dumps(sizes | shape | {"architectures": ["LlamaForCausalLM"]}))
    user.write("model/model.safetensors", "")
    tiny.make_data(tmp_path / "data.jsonl")
    user.write("r.yaml", "model: {path: model}\ndata: {train: data.jsonl}\n")
    return user


VISION_RUN = ("recipe=r.yaml", "model.path=vision", "data.train=set/rows.jsonl")
VISION_CONFIG = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "max_position_embeddings": 4096,
    "head_dim": 32,
    "rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]},
    "vision_config": tiny_vision.TOWER,
    "vision_start_token_id": tiny_vision.VISION_START,
    "vision_end_token_id": tiny_vision.VISION_END,
    "image_token_id": tiny_vision.IMAGE,
}


def write_image_rows(user, *rows):
    tiny.make_data(user.folder / "set/rows.jsonl", [{"problem": "<image>?", "answer": "1"} | row for row in rows])


def write_vision_task(user):
    """Write the model and the rows with images that `VISION_RUN` names."""
    user.write("vision/config.json", json.dumps(tiny.SIZES | VISION_CONFIG))
    user.write("vision/model.safetensors", "")
    user.write("vision/preprocessor_config.json", json.dumps({"patch_size": 2, "min_pixels": 16, "max_pixels": 1024}))
    user.write("set/notes.txt", "no image")
    for seed, name in enumerate(("a.png", "b.png")):
        (user.folder / "set" / name).write_bytes(tiny.make_image(8, 12, seed))
    write_image_rows(user, {"images": ["a.png"]}, {"images": ["b.png"]})


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it asked the network"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


def plan(user, *arguments):
    return json.loads(user("plan", "--json", *arguments).stdout)
