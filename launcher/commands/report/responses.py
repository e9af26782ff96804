"""Chooses the responses and episodes that a report shows, and cuts them to a bounded size."""

import math
from dataclasses import dataclass

from launcher.runs import Run
from launcher.runs.samples import Message, Sample, Samples, as_text

RESPONSES = 4  # shown from each step
MAX_TEXT_LENGTH = 6000  # of one message
MAX_CONVERSATION_LENGTH = 12_000  # of a prompt's messages together, and of those after it
MAX_MESSAGES = 40
MAX_LABEL_LENGTH = 200


@dataclass(frozen=True)
class Response:
    """A response or an episode, as the page shows it."""

    reward: str
    notes: list[str]
    error: str
    prompt: list[Message]
    conversation: list[Message]


def choose(run: Run) -> dict[str, list[Response]]:
    """Return responses, from best to worst, of the first and the last training step and evaluation, by title."""
    shown = {}
    for kind, title in (("train", "Training"), ("eval", "Evaluation")):
        samples = Samples(run, kind)
        for step in dict.fromkeys(samples.steps[-1:] + samples.steps[:1]):
            if responses := _best_to_worst(samples, step):
                shown[f"{title}, step {step}"] = responses
    return shown


def _best_to_worst(samples: Samples, step: int) -> list[Response]:
    """Return `RESPONSES` of a step's responses, evenly spaced by reward. The files are never held in memory."""
    ranked = sorted((math.inf if each.reward is None else -each.reward, each.place) for each in samples.read([step]))
    indices = dict.fromkeys((len(ranked) - 1) * part // (RESPONSES - 1) for part in range(RESPONSES) if ranked)
    return [_response(sample) for sample in samples.at(ranked[index][1] for index in indices)]


def _response(sample: Sample) -> Response:
    truth = sample.record.get("ground_truth")
    notes = [] if truth is None else [f"ground truth: {_shorten(as_text(truth), MAX_TEXT_LENGTH)}"]
    notes += (_shorten(note, MAX_LABEL_LENGTH) for note in sample.describe("advantage", "length", "turns", "end"))
    return Response(
        reward="none" if sample.reward is None else f"{sample.reward:.3g}",
        notes=notes + ["truncated at the length limit"] * (sample.end == "length"),
        error=_shorten(sample.error, MAX_TEXT_LENGTH),
        prompt=_bounded(sample.prompt),
        conversation=_bounded(sample.conversation),
    )


def _bounded(messages: list[Message]) -> list[Message]:
    """Leave out the middle of a long conversation, then cut its longest messages until the rest fits."""
    if (excess := len(messages) - MAX_MESSAGES) > 0:
        gap = Message("", f"[{excess:,} message(s) left out]", "")
        messages = [*messages[: MAX_MESSAGES // 2], gap, *messages[-MAX_MESSAGES // 2 :]]
    limit, room = MAX_TEXT_LENGTH, MAX_CONVERSATION_LENGTH
    for index, length in enumerate(sorted(min(len(message.text), MAX_TEXT_LENGTH) for message in messages)):
        if length > (share := room // (len(messages) - index)):
            limit = share
            break
        room -= length
    return [Message(role, _shorten(label, MAX_LABEL_LENGTH), _shorten(text, limit)) for role, label, text in messages]


def _shorten(text: str, limit: int) -> str:
    """Remove the middle of a long text. The end is kept, because it holds the final answer."""
    half = limit // 2
    if len(text) <= limit:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
