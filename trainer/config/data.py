"""Where the rows come from, and how they become prompts."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, PositiveInt

from trainer.config.types import Arguments, Text
from trainer.core.schema import Section

BUILTIN = "builtin:"
# Single braces are left alone, because prompts are full of LaTeX: `\boxed{answer}` must not give the answer away.
PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w .-]*?)\s*\}\}")


def _sources(value: Any) -> Any:
    if not listed(value) or not all(isinstance(spec, str) and spec for spec in listed(value)):
        raise ValueError("must be a file, folder, glob or OWNER/NAME:CONFIG:SPLIT, or a list of those")
    return [str(spec) for spec in value] if isinstance(value, list) else str(value)


def _has_placeholder(template: str) -> str:
    if not PLACEHOLDER.search(template):
        raise ValueError("would make every prompt the same; write {{ prompt }} or {{ COLUMN }} where the text goes")
    if re.search(r"\{%|\{\{\s*\w+\s*[|\[(]", template):
        raise ValueError("takes no Jinja statements or filters; write only {{ prompt }} or {{ COLUMN }}")
    return template


def listed(sources: Any) -> list[str]:
    return sources if isinstance(sources, list) else [] if sources is None else [sources]


Sources = Annotated[str | list[str], PlainValidator(_sources)]


class Data(Section):
    train: Sources = Field(
        description="A file, folder, glob, hub id (`OWNER/NAME:CONFIG:SPLIT`) or `builtin:addition`, or a list of them."
    )
    eval: Sources | None = Field(None, description="Held-out rows, in the same forms. A built-in task brings its own.")
    prompt_column: Text | None = Field(None, description="Holds the prompt or the messages. Default: recognised.")
    answer_column: Text | None = Field(None, description="Holds the ground truth. Default: recognised.")
    response_column: Text | None = Field(None, description="For `sft`: holds the text to learn. Default: recognised.")
    prompt_template: Annotated[str, AfterValidator(_has_placeholder)] | None = Field(
        None, description="What the user's message becomes, with `{{ prompt }}` or any `{{ COLUMN }}` filled in."
    )
    system_prompt: Text | None = Field(None, description="The system message of every row, in place of its own.")
    chat_template: Text | None = Field(
        None, description="A `.jinja` file, or another tokenizer's folder or hub id. Default: the model's own."
    )
    chat_template_kwargs: Arguments = Field({}, description="Variables of that template, such as `enable_thinking`.")
    drop_repeats: bool = Field(False, description="Keep only the first row of each prompt; for `sft`, conversation.")
    max_prompt_tokens: PositiveInt = Field(1024, description="Longer prompts are skipped and counted.")
    max_tokens: PositiveInt = Field(4096, description="For `sft`: longer conversations are skipped and counted.")
    min_pixels: PositiveInt | None = Field(None, description="Smaller images are enlarged. Default: the model's own.")
    max_pixels: PositiveInt | None = Field(None, description="Larger images are shrunk. Default: the model's own.")
    shuffle: bool = Field(True, description="Draw each epoch in a new seeded order.")

    @property
    def held_out(self) -> str | list[str] | None:
        return self.eval or (self.train if all(spec.startswith(BUILTIN) for spec in listed(self.train)) else None)
