"""What `--tiny` puts in the place of an async reward, such as a judge."""

import asyncio


async def compute_score(solution_str: str, **others: object) -> float:
    """Return a hash of the response, after letting the other calls run."""
    await asyncio.sleep(0.01)
    return sum(map(ord, solution_str)) % 1000 / 1000
