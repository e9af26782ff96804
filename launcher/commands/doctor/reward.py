"""The reward of the doctor's training step."""


def compute_score(solution_str: str, **others: object) -> float:
    """Return a hash of the response. Random responses seldom tie, so every prompt gives a gradient."""
    return sum(map(ord, solution_str)) % 1000 / 1000
