"""Tells a model's reasoning from the reply that follows it."""

import re

# Each opening tag, and the tag that closes it.
TAGS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "thought", "reasoning", "seed:think")} | {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    # In gpt-oss's format, only the final channel is the reply.
    "<|channel|>analysis": "<|channel|>final",
    "<|channel|>commentary": "<|channel|>final",
}
TAG = re.compile("|".join(map(re.escape, [*TAGS, *TAGS.values()])))
SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^\s<>]{1,40}[|\uff5c]>|</?(?:s|pad|unk|[be]os|\w{2,20}_\w{1,20})>|\[/?INST\]")


def after_reasoning(response: str) -> str | None:
    """Return what follows the last reasoning in `response`, or None if that reasoning never closes.

    A closing tag without an opening one also ends the reasoning, since the prompt may have opened it.
    """
    start, awaited = 0, None
    for tag in TAG.finditer(response):
        if awaited is None and tag[0] in TAGS:
            awaited = TAGS[tag[0]]
        elif awaited in (None, tag[0]):
            start, awaited = tag.end(), None
    return None if awaited else response[start:]


def opens_with_reasoning(response: str) -> bool:
    return response.lstrip().startswith(tuple(TAGS))
