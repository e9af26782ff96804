"""One prompt, from any of the column layouts that are recognised."""

import math
import re
from dataclasses import dataclass
from typing import Any, Protocol

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("ground_truth", "answer", "expected_answer")
ROLES = ("system", "developer", "user", "assistant", "tool")
WORKED_SOLUTION = re.compile(r".*####(?: |(?=-?\d))(.*)", re.DOTALL)  # as in GSM8K
THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Row:
    messages: list[dict[str, Any]]
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]

    @property
    def answered(self) -> bool:
        """NaN is how pandas holds a missing value."""
        truth = self.ground_truth.strip() if isinstance(self.ground_truth, str) else self.ground_truth
        return truth not in (None, "", []) and not (isinstance(truth, float) and math.isnan(truth))


class Dataset(Protocol):
    fingerprint: str  # changes with the content, not with the path
    unanswered: str | None  # where the first row without a ground truth is

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


def parse(record: Any, default_source: str) -> Row:
    """Raises ValueError with the remedy. Columns that mean nothing here reach the reward in `extra_info`."""
    if not isinstance(record, dict):
        raise ValueError('is not a JSON object; write one {"prompt": ..., "answer": ...} a line')
    rest = {key: value for key, value in record.items() if value is not None}
    prompt_column = next((column for column in PROMPT_COLUMNS if column in rest), None)
    if prompt_column is None:
        found = ", ".join(rest) or "none"
        raise ValueError(f"has no prompt (its columns: {found}); name the column one of {', '.join(PROMPT_COLUMNS)}")
    messages = _messages(prompt_column, rest.pop(prompt_column))
    if any(SURROGATE.search(message["content"]) for message in messages):  # no tokenizer takes it
        raise ValueError(f"`{prompt_column}` holds half of a surrogate pair, as from a cut emoji; remove it")

    verl = rest.pop("reward_model", {})
    extra_info = rest.pop("extra_info", {})
    if not isinstance(verl, dict) or not isinstance(extra_info, dict):
        raise ValueError("`reward_model` and `extra_info` must be JSON objects; mend or rename the column")
    truth = verl.get("ground_truth")
    answer_column = next((column for column in ANSWER_COLUMNS if column in rest), None)
    if truth is None and answer_column:
        truth = rest.pop(answer_column)
        if answer_column == "answer" and isinstance(truth, str) and (worked := WORKED_SOLUTION.match(truth)):
            truth = worked[1].strip()
            truth = truth.replace(",", "") if THOUSANDS.fullmatch(truth) else truth
    source = str(rest.pop("data_source", default_source))
    return Row(messages, truth, source, rest | extra_info)


def _messages(column: str, prompt: Any) -> list[dict[str, Any]]:
    if isinstance(prompt, str) and prompt.strip():
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise ValueError(f"`{column}` is {prompt!r:.60}; give text, or a list of messages with `role` and `content`")
    for role in (message["role"] for message in prompt if message["role"] not in ROLES):
        # Some chat templates leave such a message out without a word.
        raise ValueError(f"`{column}` has a message whose role is {role!r:.60}; use one of {', '.join(ROLES)}")
    if prompt[-1]["role"] == "assistant":
        raise ValueError(f"`{column}` ends with the assistant's turn, so there is nothing to answer; drop that turn")
    return prompt


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("role", "content"))
