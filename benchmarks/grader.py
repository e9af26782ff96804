"""How often the `math` reward agrees with math-verify's own tests: `python -m benchmarks.grader SDIST`.

`pip download --no-deps --no-binary math-verify math-verify==0.9.0` fetches the source archive. A pair is an entry
of a parametrized test that has a ground truth, a response and an expected verdict.
"""

import ast
import math
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.rewards.maths import math_reward


def pairs(archive: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the file and line of each pair, and its arguments by name."""
    with tarfile.open(archive) as tar:
        for member in tar:
            if Path(member.name).match("tests/test_*.py") and (file := tar.extractfile(member)):
                for node in ast.walk(ast.parse(file.read())):
                    match node:
                        case ast.Call(ast.Attribute(attr="parametrize"), [ast.Constant(str(text)), ast.List(entries)]):
                            names = text.replace(" ", "").replace("result", "expected").split(",")
                            for entry in entries if {"gold", "pred", "expected"} <= set(names) else []:
                                where = f"{Path(member.name).name}:{entry.lineno}"
                                values = eval(ast.unparse(entry), {"math": math})  # one pair computes its truth
                                yield where, dict(zip(names, values, strict=True))


def main(archive: Path) -> None:
    found, agreed = list(pairs(archive)), 0
    for where, pair in found:
        reward = math_reward("", pair["pred"], pair["gold"])
        agreed += reward == pair["expected"]
        if reward != pair["expected"]:
            print(f"{where}: reward {reward:g} for {pair['pred'][-90:]!r}, with the truth {pair['gold'][-90:]!r}")
    print(f"{agreed} of {len(found)} pairs agree ({agreed / len(found):.1%})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
