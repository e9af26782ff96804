"""The `math` reward."""

import re
from typing import Any

MARKED = re.compile(r"(?:####|\bAnswer\s*:)[\s*]*([^\n]+)", re.IGNORECASE)
NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?")


def math_reward(data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None) -> float:
    r"""1 if math-verify finds the final answer equal to the ground truth, else 0.

    The final answer is the last `\boxed{}`, or what follows the last `####` or `Answer:`, whichever comes later.
    With no marker it is the last number or expression in the text.
    """
    from math_verify import parse, verify

    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    final = _final_answer(solution_str)
    answer = parse(solution_str if final is None else final)
    return float(any(verify(parse(_as_latex(str(truth))), answer) for truth in truths))


def _as_latex(text: str) -> str:
    text = text.strip()
    if NUMBER.fullmatch(text):
        text = re.sub(r"^(-?)0+(?=\d)", r"\1", text)
    return text if "$" in text.replace(r"\$", "") or r"\boxed" in text else rf"\boxed{{{text}}}"


def _final_answer(text: str) -> str | None:
    boxed = text.rfind(r"\boxed")
    marks = list(MARKED.finditer(text))
    if marks and marks[-1].start() > boxed:
        final = marks[-1].group(1).strip(" *\r").removesuffix(".")
        if re.fullmatch(r"\$?[^$]*(?<![\\a-zA-Z])[a-zA-Z]{2,}.*|\$[^$]+", final):  # prose, or a price
            return text[marks[-1].start(1) :] if not NUMBER.search(final) else final
        return _as_latex(final)
    if boxed < 0:
        return None
    depth = 0
    for end in range(boxed, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if text[end] == "}" and depth == 0:
            return text[boxed : end + 1]
    return text[boxed:]
