"""Whether one model can teach another: their logits are compared id by id. Imports no torch."""

import json
from pathlib import Path

from trainer.core.errors import UserError
from trainer.models.architecture import Architecture

REMEDY = "use a teacher with the student's tokenizer"


def check(student_folder: Path, student: Architecture, teacher_folder: Path, teacher: Architecture) -> None:
    """An id that only one of the tokenizers has is no conflict: chat models add some to their base model's."""
    setting = f"teacher.path={teacher_folder}"
    if teacher.vocabulary < student.vocabulary:
        raise UserError(
            f"{setting}: has {teacher.vocabulary} ids, but the student can write {student.vocabulary}; {REMEDY}"
        )
    ours, theirs = _tokens(student_folder, "model.path"), _tokens(teacher_folder, "teacher.path")
    if differing := sorted(id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]):
        first = differing[0]
        raise UserError(
            f"{setting}: {len(differing)} id(s) mean other tokens than to the student, such as {first}, which is "
            f"{theirs[first]!r} and not {ours[first]!r}; {REMEDY}"
        )


def _tokens(folder: Path, key: str) -> dict[int, str]:
    try:
        saved = json.loads((folder / "tokenizer.json").read_bytes())
        vocabulary = saved["model"]["vocab"]
        if isinstance(vocabulary, list):  # a unigram model lists tokens with their scores
            vocabulary = {token: id for id, (token, _) in enumerate(vocabulary)}
        added = {token["id"]: token["content"] for token in saved.get("added_tokens", [])}
        return {id: token for token, id in vocabulary.items()} | added
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"{key}={folder}: has no readable tokenizer.json, so the two models' tokens cannot be compared; "
            "write one with the tokenizer's save_pretrained"
        ) from None
