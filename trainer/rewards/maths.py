"""The `math` and `math_format` rewards."""

import re
from typing import Any

# `#### Step 2` and `#### 2. Check` are Markdown headings, not GSM8K's marker.
MARKED = re.compile(
    r"(?:####(?![# \t*]*(?:[a-z]{2,}:?\**\s+\S|\d+[.)][ *]+[a-z]))|\bAnswer\**\s*:)[\s*]*([^\n#][^\n]*)", re.IGNORECASE
)
NUMBER = re.compile(r"-?\d[\d,]*(\.\d+)?")
VALUE = re.compile(r"(?:(?<![\w)])-)?(?:\\[dt]?frac\{\d+\}\{\d+\}|\d+(?:,\d{3})*(?:\.\d+|/\d+)?)")
FORMULA = re.compile(r"\$[^$]+\$|\\\(.+?\\\)|\\\[.+?\\\]")
BRACED = re.compile(r"\{[^{}]*\}")
WORD = re.compile(r"(?:^|\s)\(?[a-zA-Z]{2,}[.,:;!)]?(?:\s|$)")
NO_UNIT = r"(?:sqrt|pi|and|or|to|times|plus|minus|over|hundred|thousand|[mb]illion)\b"
QUANTITY = re.compile(rf"\$?({NUMBER.pattern}(?:/\d+)?)(?=[.,]?(?:\s+(?!{NO_UNIT})\(?[a-zA-Z]{{2}}|$))")


def math_reward(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, wrong: float = 0.0
) -> float:
    r"""Return 1 if math-verify finds the final answer equal to the ground truth, and `wrong` otherwise.

    The final answer is the last `\boxed{}`, or what follows the last `####` or `Answer:`, whichever comes later.
    Without such a marker it is the last number in the text, or the last expression if the ground truth is not a plain
    number.
    """
    from math_verify import parse, verify

    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    final = _final_answer(solution_str)
    if final is None:
        final = solution_str
        if all(NUMBER.fullmatch(str(truth).strip()) for truth in truths):
            # Given the full text, math-verify would evaluate `3 + 4`, and so reward repeating the question.
            final = _as_latex(["", *VALUE.findall(solution_str)][-1])
    answer = parse(final)
    return 1.0 if any(verify(parse(_as_latex(str(truth))), answer) for truth in truths) else float(wrong)


def math_format_reward(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None
) -> dict[str, float]:
    r"""Score 0.9 for a correct last `\boxed{}`, plus 0.1 for opening with `<think>...</think>` before a box."""
    boxed = _last_boxed(solution_str)
    right = math_reward(data_source, boxed, ground_truth) if boxed else 0.0
    thought, _, rest = solution_str.partition("</think>")
    formed = float(thought.lstrip().startswith("<think>") and _last_boxed(rest) is not None)
    return {"score": 0.9 * right + 0.1 * formed, "acc": right, "format": formed}


def _as_latex(text: str) -> str:
    text = text.strip()
    if NUMBER.fullmatch(text):
        text = re.sub(r"^(-?)0+(?=\d)", r"\1", text)
    return text if FORMULA.search(text.replace(r"\$", "")) or r"\boxed" in text else rf"\boxed{{{text}}}"


def _final_answer(text: str) -> str | None:
    """Return the part of `text` that is marked as the final answer, or None if there is no marker."""
    boxed = text.rfind(r"\boxed")
    marks = list(MARKED.finditer(text))
    if marks and marks[-1].start() > boxed and (boxed < 0 or _has_value(marks[-1][1])):
        return _after_marker(text[marks[-1].start(1) :])
    return None if boxed < 0 else _last_boxed(text) or text[boxed:]


def _last_boxed(text: str) -> str | None:
    r"""Return the last `\boxed{...}`, or None if there is none or its braces do not close."""
    if (boxed := text.rfind(r"\boxed")) < 0:
        return None
    depth = 0
    for end in range(boxed, len(text)):
        depth += {"{": 1, "}": -1}.get(text[end], 0)
        if text[end] == "}" and depth == 0:
            return text[boxed : end + 1]
    return None


def _has_value(line: str) -> bool:
    """Return whether the text after a marker could be an answer, unlike in `That is my answer: I am sure`."""
    return bool(NUMBER.search(line) or FORMULA.search(line)) or len(line.split()) == 1


def _after_marker(rest: str) -> str:
    line = rest.partition("\n")[0].replace("**", "").strip().removesuffix(".")
    if quantity := QUANTITY.match(line):  # `$18`, or `18 eggs in 2 days`
        return _as_latex(quantity[1].rstrip(","))
    if re.match(rf"{NUMBER.pattern}\s+{NO_UNIT}", line):  # math-verify would pick one number out of it
        return _as_latex(re.sub(r"\s+(?:and|or)\s+", ", ", re.sub(r"sqrt\(([^()]*)\)", r"\\sqrt{\1}", line)))
    prose = " " in line and WORD.search(BRACED.sub("", line))
    if not prose and line not in ("$$", r"\["):
        return _as_latex(line)
    return line if NUMBER.search(line) or FORMULA.search(line) else rest
