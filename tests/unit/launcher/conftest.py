import json
import os

import pytest
import yaml
from click.testing import CliRunner

from launcher.cli import main
from launcher.config import overrides, settings
from tests.support import tiny
from tests.support.cluster import User


class Typist(User):
    """Runs the launcher in this process, which is quicker."""

    def __call__(self, *arguments, code=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == code, result.output + self.logs()
        return result

    def script(self, *arguments):
        return self("submit", "--dry-run", *arguments).stdout

    def refused(self, *arguments):
        """The error of a real submission, which must leave nothing behind."""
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
    """In a folder with a recipe `r.yaml`, its data, and as much of a model as the launcher reads."""
    user = Typist(tmp_path)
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
