"""The settings of the data: where the rows come from, and how they become prompts."""

import datetime
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, PositiveInt, ValidationInfo

from trainer.config import entries
from trainer.config.entries import BUILTIN, Entry, PromptTemplate, listed
from trainer.config.types import Arguments, Text
from trainer.core.schema import Section


def _sources(value: Any, info: ValidationInfo) -> Any:
    return entries.parse(value, f"data.{info.field_name}")


def _dumped(sources: Any) -> Any:
    if isinstance(sources, list) and isinstance(sources[0], Entry):
        return [entry.model_dump(exclude_none=True) for entry in sources]
    return sources


def _date(value: Any) -> str:
    try:
        return datetime.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError("is not a date; write it as YYYY-MM-DD") from None


Sources = Annotated[str | list[str] | list[Entry], PlainValidator(_sources), PlainSerializer(_dumped)]


class Data(Section):
    """`data.*`: the data sets, their columns, and the templates."""

    train: Sources = Field(
        description="The training data: a file, folder, glob, hub id (`OWNER/NAME:CONFIG:SPLIT`) or a built-in "
        "task such as `builtin:addition`, or a list of them. A list of entries such as "
        "`{path: FILE, name: NAME, weight: 3}` is a [mixture](mixtures.md)."
    )
    eval: Sources | None = Field(
        None, description="The evaluation data, in the same forms. A built-in task has its own."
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
    prompt_template: PromptTemplate | None = Field(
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
        description="Prompts with more tokens are skipped and counted, never truncated.",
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
    def held_out(self) -> str | list[str] | list[Entry] | None:
        """The evaluation data: `data.eval`, or else the built-in tasks and generators of `data.train`."""
        if self.eval:
            return self.eval
        if mixed := self.entries("train"):
            own = [entry for entry in mixed if entry.is_generated or _all_built_in(entry.specs)]
            return [Entry(path=entry.path, name=entry.name) for entry in own] or None
        return self.train if _all_built_in(listed(self.train)) else None

    def entries(self, split: str) -> list[Entry]:
        """Return the sources of a split that is a mixture, or else an empty list."""
        found = [each for each in listed(self.train if split == "train" else self.held_out) if isinstance(each, Entry)]
        if split == "train":
            return found

        def trained_with(entry: Entry) -> dict[str, Any] | None:
            """Return the arguments of this generator's training source: that of the same name, or else the only one."""
            same = [each for each in self.entries("train") if each.path == entry.path]
            same = [each for each in same if each.name == entry.name] or same
            return same[0].generator_kwargs if len(same) == 1 else None

        return [
            entry.model_copy(update={"generator_kwargs": trained_with(entry)})
            if entry.is_generated and entry.generator_kwargs is None
            else entry
            for entry in found
        ]

    def specs(self, split: str) -> list[str]:
        """Return the files, folders, globs, hub ids, tasks and generators of all sources of a split."""
        mixed = [spec for entry in self.entries(split) for spec in entry.specs]
        return mixed or listed(self.train if split == "train" else self.held_out)


def _all_built_in(specs: list[str]) -> bool:
    return all(spec.startswith(BUILTIN) for spec in specs)
