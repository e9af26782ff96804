"""The `math` and `math_format` rewards.

Every command of the launcher imports this module. The parsers are slow to compile, so only a call imports them.
"""

from typing import Any

from trainer.rewards.reasoning import opens_with_reasoning


def math_reward(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, wrong: float = 0.0
) -> float:
    r"""Return 1 if the final answer after the reasoning equals the ground truth, and `wrong` otherwise.

    The final answer is what the last `\boxed{}`, `Answer:`, `####` or `<answer>` gives. Without such a marker it is the
    last number in the text, or the last expression if the ground truth is not a plain number.
    """
    from trainer.rewards import comparison, final_answer

    reply, truths = comparison.reply_of(solution_str), comparison.accepted_answers(ground_truth)
    answer = final_answer.marked(reply)
    if answer is None:
        numbers = all(map(comparison.is_number, truths))
        answer = final_answer.last_number(reply) if numbers else final_answer.in_prose(reply)
    return 1.0 if comparison.is_right(answer, truths) else float(wrong)


def math_format_reward(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None
) -> dict[str, float]:
    r"""Score 0.9 for a correct `\boxed{}` after the reasoning, plus 0.1 for opening with reasoning before a box."""
    from trainer.rewards import comparison, final_answer

    answer = final_answer.boxed(comparison.reply_of(solution_str))
    right = float(answer is not None and comparison.is_right(answer, comparison.accepted_answers(ground_truth)))
    formed = float(answer is not None and opens_with_reasoning(solution_str))
    return {"score": 0.9 * right + 0.1 * formed, "acc": right, "format": formed}
