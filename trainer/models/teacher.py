"""Checks that one model can be distilled into another. Their logits are compared by token id."""

import json
from pathlib import Path

from trainer.core.errors import UserError
from trainer.models import remote_code
from trainer.models.architecture import Architecture

REMEDY = "use a teacher with the student's tokenizer"


def check(student_folder: Path, student: Architecture, teacher_folder: Path, teacher: Architecture) -> None:
    """Check that the teacher has every token id of the student, and that each id is the same token in both.

    An id that only one tokenizer defines is allowed, because chat models add tokens to those of their base model.
    """
    setting = f"teacher.path={teacher_folder}"
    if teacher.vocabulary < student.vocabulary:
        raise UserError(
            f"{setting}: has {teacher.vocabulary} token ids, but the student has {student.vocabulary}; {REMEDY}"
        )
    ours, theirs = _tokens(student_folder, "model.path"), _tokens(teacher_folder, "teacher.path")
    if differing := sorted(id for id in ours.keys() & theirs.keys() if ours[id] != theirs[id]):
        first = differing[0]
        raise UserError(
            f"{setting}: {len(differing)} token id(s) differ from the student's: for example, id {first} is "
            f"{theirs[first]!r} for the teacher and {ours[first]!r} for the student; {REMEDY}"
        )


def _tokens(folder: Path, key: str) -> dict[int, str]:
    try:
        converted = remote_code.tokenizer_files(folder).get("tokenizer.json")
        saved = converted or json.loads((folder / "tokenizer.json").read_bytes())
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
