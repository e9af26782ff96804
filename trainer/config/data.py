"""The settings of the data: where the rows come from, and how they become prompts."""

import datetime
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, PositiveInt

from trainer.config.types import Arguments, Text
from trainer.core.schema import Section

BUILTIN = "builtin:"
# Single braces are left alone, because prompts are full of LaTeX: filling in `\boxed{answer}` would leak the answer.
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


def _date(value: Any) -> str:
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("is not a date; write it as YYYY-MM-DD") from None


def listed(sources: Any) -> list[str]:
    """Return a value of `data.train` or `data.eval` as a list."""
    return sources if isinstance(sources, list) else [] if sources is None else [sources]


Sources = Annotated[str | list[str], PlainValidator(_sources)]


class Data(Section):
    """`data.*`: the data sets, their columns, and the templates."""

    train: Sources = Field(
        description="The training data: a file, folder, glob, hub id (`OWNER/NAME:CONFIG:SPLIT`) or a built-in "
        "task such as `builtin:addition`, or a list of them. In verl: `train_files`."
    )
    eval: Sources | None = Field(
        None, description="The evaluation data, in the same forms. A built-in task has its own. In verl: `val_files`."
    )
    prompt_column: Text | None = Field(
        None,
        description="The column with the prompt or the chat messages. Default: the first of `prompt`, `messages`, "
        "`question` and `problem`, or else ShareGPT's or Alpaca's columns.",
    )
    answer_column: Text | None = Field(
        None,
        description="The column with the ground truth. Default: the first of verl's `reward_model.ground_truth`, "
        "`ground_truth`, `answer` and `expected_answer`.",
    )
    response_column: Text | None = Field(
        None,
        description="For `sft`: the column with the response to learn. Default: the first of `response`, `completion`, "
        "`generated_solution`, `solution` and `answer`.",
    )
    prompt_template: Annotated[str, AfterValidator(_has_placeholder)] | None = Field(
        None,
        description="A template for each user's message. `{{ prompt }}` stands for the message, and `{{ COLUMN }}` for "
        "any column of the row.",
    )
    system_prompt: Text | None = Field(None, description="A system message for every row. It replaces the row's own.")
    chat_template: Text | None = Field(
        None,
        description="The chat template: a `.jinja` file, or the folder or hub id of another tokenizer. Default: the "
        "model's own.",
    )
    chat_template_kwargs: Arguments = Field(
        {}, description="Variables for the chat template, such as `enable_thinking`."
    )
    tools_in_prompt: bool | None = Field(
        None,
        description="Describe the tools in the system message, and write calls and results as plain text if the chat "
        "template cannot. Default: true if the run has `tools` or `environment` and the template never reads `tools`.",
    )
    date: Annotated[str, PlainValidator(_date)] | None = Field(
        None,
        description="The date that a chat template prints with `strftime_now`, as YYYY-MM-DD. Default: the day of "
        "submission.",
    )
    drop_repeats: bool = Field(
        False, description="Of rows with the same prompt (for `sft`, the same conversation), keep only the first."
    )
    max_prompt_tokens: PositiveInt = Field(
        1024,
        description="Prompts with more tokens are skipped and counted, never truncated. In verl: `max_prompt_length`.",
    )
    max_tokens: PositiveInt = Field(
        4096, description="For `sft`: conversations with more tokens are skipped and counted, never truncated."
    )
    min_pixels: PositiveInt | None = Field(
        None, description="Images with fewer pixels are scaled up. Default: the model's own limit."
    )
    max_pixels: PositiveInt | None = Field(
        None, description="Images with more pixels are scaled down. Default: the model's own limit."
    )
    shuffle: bool = Field(True, description="Shuffle the rows for each epoch, in an order that depends on `seed`.")

    @property
    def held_out(self) -> str | list[str] | None:
        """The evaluation data: `data.eval`, or else the built-in tasks of `data.train`, which have their own."""
        return self.eval or (self.train if all(spec.startswith(BUILTIN) for spec in listed(self.train)) else None)
