"""Where the rows come from, and how they become prompts."""

from pydantic import Field, PositiveInt

from trainer.config.types import Text
from trainer.schema import Section

BUILTIN = "builtin:"


class Data(Section):
    train: Text = Field(description="A JSONL file, a folder of them, or `builtin:addition`.")
    eval: Text | None = Field(None, description="Held-out prompts. A built-in task brings its own.")
    max_prompt_tokens: PositiveInt = Field(1024, description="Longer prompts are skipped and counted.")
    max_tokens: PositiveInt = Field(4096, description="For `sft`: longer conversations are skipped and counted.")
    shuffle: bool = Field(True, description="Draw each epoch in a new seeded order.")

    @property
    def held_out(self) -> str | None:
        return self.eval or (self.train if self.train.startswith(BUILTIN) else None)
