"""Goldens: what the command line produces for a few fixed inputs.

`python -m tests.compat.goldens [CASE ...]` records them again, after a change that is meant to alter a result.
"""

import hashlib
import json
import platform
import re
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from tests.support import tiny
from tests.support.cluster import User

FOLDER = Path(__file__).with_name("goldens")
ROOT = Path(__file__).parents[2]

EVERY_RUN = "model.path=model data.train=data.jsonl data.eval=data.jsonl eval.every_steps=2 train.steps=3 train.lr=3e-3"
EVERY_RUN += (
    " algorithm.prompts_per_step=4 train.micro_batch_tokens=40 cluster.device=cpu cluster.env.OMP_NUM_THREADS=1"
)
SAMPLED = "reward=reward.py rollout.max_new_tokens=6 algorithm.samples_per_prompt=4 log.samples=4"
RUNS = {
    "grpo": f"{SAMPLED} gpus=2 algorithm.updates_per_step=2 algorithm.kl_coef=0.05 train.warmup_steps=2",
    "dapo": f"{SAMPLED} gpus=2 algorithm.name=dapo algorithm.prompts_per_round=3 algorithm.updates_per_step=2"
    " reward=reward.py:starts_with_digit rollout.tp=2 algorithm.mask_truncated=false",
    "sft": "algorithm.name=sft data.train=chats.jsonl data.eval=chats.jsonl algorithm.average=sequence",
    "distillation": f"{SAMPLED} algorithm.name=distillation teacher.path=teacher teacher.top_k=8",
    "fsdp": f"{SAMPLED} gpus=2 train.backend=fsdp train.tp=2 lora.rank=4 algorithm.kl_coef=0.05",
    "one-step-off": f"{SAMPLED} gpus=3 rollout.gpus=1 algorithm.updates_per_step=2",
}
SCRIPTS = {
    "h100": "cluster=h100 gpus=4 train.tp=2",
    "gb200": "cluster=gb200 nodes=4 time=4:00:00 cluster.account=research",
    "pyxis": "cluster=gb200 nodes=1 cluster.container.image=/images/engines.sqsh",
    "apptainer": "cluster=h100 nodes=2 cluster.container.image=/images/engines.sif",
    "local": "cluster=local cluster.device=cpu gpus=2",
}
SECOND_REWARD = """

def starts_with_digit(solution_str, **unused):
    return {"score": float(solution_str[:1].isdigit()), "length": len(solution_str)}
"""


def machine():
    """Return what decides the last bits of a result: the CPU's model and features, and torch's version."""
    cpu = re.findall(
        r"(?m)^(?:model|cpu family|vendor_id|flags|CPU part|Features)\s*:.*", Path("/proc/cpuinfo").read_text()
    )
    digest = hashlib.sha256("\n".join(sorted(set(cpu))).encode()).hexdigest()[:16]
    return f"{platform.machine()} {digest}, torch {version('torch')}"


def write_inputs(folder):
    tiny.make_model(folder / "model")
    tiny.make_model(folder / "teacher", seed=1, num_hidden_layers=3)
    tiny.make_data(folder / "data.jsonl", 8)
    tiny.make_reward(folder / "reward.py", tiny.REWARD + SECOND_REWARD)
    turns = [("user", "{}?"), ("assistant", "so {}"), ("user", "why?"), ("assistant", "it is {}")]
    chats = [{"messages": [{"role": role, "content": text.format(n**3)} for role, text in turns]} for n in range(8)]
    tiny.make_data(folder / "chats.jsonl", chats)


def run(folder, case):
    """Train a case in a folder that has the inputs, and return its metrics, samples and weights' checksum."""
    settings = dict(word.split("=") for word in f"{EVERY_RUN} {RUNS[case]}".split())
    done = User(folder).submit(*(f"{key}={value}" for key, value in settings.items()), f"name={case}", "--wait")
    samples = sorted(done.folder.glob("samples/*.jsonl"))
    return {
        "machine": machine(),
        # No two runs take the same time, but they must report the same phases.
        "metrics": [{k: None if k.startswith("time/") else v for k, v in row.items()} for row in done.metrics()],
        "samples": {path.name: list(map(json.loads, path.read_text().splitlines())) for path in samples},
        "weights": hashlib.sha256((done.folder / "hf/model.safetensors").read_bytes()).hexdigest(),
    }


def script(folder, case):
    """Return a case's batch script up to the shell libraries, which are copied into it unchanged."""
    user = User(folder)
    user.on_path("sbatch", "[[ $* == *--version ]]")
    for name in ("sinfo", "scontrol"):
        user.on_path(name, "exit 1")
    user.env["HF_HOME"] = str(folder / "hub")
    arguments = f"name=golden model.path=model data.train=data.jsonl rollout.max_new_tokens=6 {SCRIPTS[case]}"
    text = user("submit", "--dry-run", *arguments.split()).stdout.partition("\n# ----")[0]
    for place, name in ((folder, "FOLDER"), (sys.prefix, "VENV"), (ROOT, "PROJECT")):
        text = text.replace(str(place), f"/{name}")
    text = re.sub(r"(slurm-rl-\$UID-)\w+\n", r"\1KEY\n", text).replace(f"== {platform.machine()} ]]", "== ARCH ]]")
    return re.sub(r"/VENV/bin/python[\d.]*", "/VENV/bin/python", text)


def main(cases):
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name))
        for case in cases or [*SCRIPTS, *RUNS]:
            if case in SCRIPTS:
                (FOLDER / f"{case}.sbatch").write_text(script(folder, case))
            else:
                (FOLDER / f"{case}.json").write_text(json.dumps(run(folder, case), indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
