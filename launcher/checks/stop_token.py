"""Checks before the queue that a run with LoRA can learn the token that ends a turn. The job checks it again."""

import contextlib
import struct

from launcher import console
from launcher.config.settings import Training
from trainer.core.errors import UserError
from trainer.data import template
from trainer.data.rendering import Renderer
from trainer.data.turns import Turns
from trainer.models import hub, stop_rows


def check(settings: Training, cache: hub.Cache) -> None:
    """Print a notice if the token cannot be learned. The weights are not downloaded for this."""
    if not settings.lora.rank:
        return
    folder = hub.fetch(settings.model, cache=cache, patterns=["config.json"])
    if not (tokenizer := template.read_tokenizer(folder, settings.data, cache)):
        return
    with contextlib.suppress(UserError, ValueError, TypeError, struct.error):  # damaged files are left to the job
        renderer = Renderer(tokenizer, settings.data)
        token = Turns(renderer).stop_token if renderer.source else tokenizer.named.get("eos_token")
        tokens = {id: text for text, id in tokenizer.added.items() if text == token}
        for notice in stop_rows.notices(settings, folder, tokens):
            console.notice(notice)
