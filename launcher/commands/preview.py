"""`preview`: shows the prompts that the model would get, and how the reward scores a response."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import trainer
from launcher import console
from launcher.checks import episodes, fetch, hub_cache, model, reward, rows, services
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.models import hub


def print_preview(arguments: Sequence[str], count: int, answer: str | Sequence[str] | None) -> None:
    """Print the first `count` prompts, and the reward for each response in `answer`.

    With tools or an environment, those are the turns of an episode. The tokenizer and the user's code run in other
    processes. No weights are needed.
    """
    settings = fetch.training_settings(arguments)
    answers = [answer] if isinstance(answer, str) else list(answer or ())
    if answers and not (settings.scores or settings.multi_turn):
        raise UserError(f"--answer: this {settings.algorithm.name} run scores no responses; remove the flag")
    if importlib.util.find_spec("transformers") is None:
        raise UserError(f"{sys.executable}: has no transformers, which preview needs; install it and math-verify")
    if settings.calls_reward:
        reward.check(settings)
    episodes.check(settings)
    services.check(settings)
    cache = hub_cache.for_submit(settings, dry=False)
    settings = model.with_vision(fetch.pin(settings, cache), cache)
    rows.check(settings, render=False)  # the other process renders them, with the tokenizer itself
    request = {
        "config": settings.model_dump(mode="json", include=set(Config.model_fields)),
        "folder": str(
            hub.fetch(settings.model, cache=cache, patterns=[*hub.TOKENIZER_FILES, "*processor_config.json"])
        ),
        "rows": count,
        "answers": answers,
    }
    path = [str(Path(trainer.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(path), "PYTHONUTF8": "1", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"HF_HUB_CACHE": cache.folder} if cache.folder else {}
    done = subprocess.run(
        [sys.executable, "-P", "-m", "trainer.preview"],
        input=json.dumps(request).encode(),
        capture_output=True,
        env=os.environ | env | ({"HF_HUB_OFFLINE": "1"} if cache.only else {}),
    )
    shown = console.plain(done.stdout.decode(errors="replace"))
    print(shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding), end="", flush=True)
    messages = done.stderr.decode(errors="replace").strip()
    if done.returncode:
        raise UserError(
            messages
            or f"reward={settings.reward}: ended its process with exit code {done.returncode}; fix the reward function"
        )
    if messages:
        console.say(messages)
