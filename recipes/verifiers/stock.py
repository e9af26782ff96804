"""A task set written for verifiers: questions about a warehouse, whose stock only a tool can tell."""

import itertools
import re
import zlib
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["StockTasks"]

GOODS = ("bolts", "nuts", "washers", "hinges", "springs", "rivets", "clamps", "pulleys", "gaskets")


def in_stock(item: str) -> int:
    return zlib.crc32(item.encode()) % 900 + 100


class Warehouse(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def count(self, item: str) -> str:
        """Return how many of an item are in stock."""
        return str(in_stock(item)) if item in GOODS else f"The items are: {', '.join(GOODS)}."


class Question(vf.TaskData):
    answer: int


class StockTask(vf.Task[Question]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(re.findall(r"-?\d+", trace.last_reply)[-1:] == [str(self.data.answer)])


class StockTasks(vf.Taskset[StockTask, vf.TasksetConfig]):
    def load(self) -> Iterator[StockTask]:
        for first, second in itertools.permutations(GOODS, 2):
            prompt = f"What is the stock of {first} minus the stock of {second}? End your answer with the number."
            yield StockTask(Question(prompt=prompt, answer=in_stock(first) - in_stock(second)), self.config.task)

    @classmethod
    def toolsets(cls, config: vf.TasksetConfig) -> list[vf.Toolset]:
        return [Warehouse(vf.SharedToolsetConfig())]


if __name__ == "__main__":  # verifiers starts the tool's server in this way
    Warehouse.run()
