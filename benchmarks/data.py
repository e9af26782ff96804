"""What a large data set costs: `python -m benchmarks.data [ROWS]`. Each opening is a process of its own."""

import csv
import json
import multiprocessing
import random
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trainer.config import Config
from trainer.data import open_split

QUESTION = "A train covers {} km in the first hour and {} km in the second. " + "How far does it go in all? " * 6
READS = 10_000


def write(path: Path, rows: int) -> None:
    """Parquet in verl's layout, the others with two columns."""
    plain = ({"question": QUESTION.format(n, n % 97), "answer": str(n + n % 97)} for n in range(rows))
    if path.suffix == ".parquet":
        import pyarrow.parquet  # type: ignore[import-untyped]

        records = [
            {
                "data_source": "trains",
                "prompt": [{"role": "user", "content": row["question"]}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": row["answer"]},
                "extra_info": {"split": "train", "index": index},
            }
            for index, row in enumerate(plain)
        ]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        return
    with path.open("w", newline="") as stream:
        if path.suffix == ".csv":
            writer = csv.DictWriter(stream, ["question", "answer"])
            writer.writeheader()
            writer.writerows(plain)
        else:
            stream.writelines(json.dumps(row) + "\n" for row in plain)


def measure(path: Path) -> tuple[float, float, float]:
    """CPU seconds to open, CPU microseconds to read a random row, and the process's peak MiB."""
    config = Config.model_validate({"runs_dir": str(path.parent), "model": {"path": "-"}, "data": {"train": str(path)}})
    start = time.process_time()
    dataset = open_split(config, "train")
    opened = time.process_time()
    for index in random.choices(range(len(dataset)), k=READS):
        dataset[index]
    reading = (time.process_time() - opened) / READS
    return (
        opened - start,
        reading * 1e6,
        int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024,
    )


def main(rows: int) -> None:
    print("| File | MiB | First opening | Its peak | Later opening | Its peak | A random row |\n" + "|---" * 7 + "|")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for suffix in ("jsonl", "csv", "parquet"):
            path = Path(folder, f"rows.{suffix}")
            pool.submit(write, path, rows).result()
            first, later = (pool.submit(measure, path).result() for _ in range(2))
            print(
                f"| {suffix} | {path.stat().st_size >> 20} | {first[0]:.1f} s | {first[2]:.0f} MiB "
                f"| {later[0] * 1e3:.0f} ms | {later[2]:.0f} MiB | {later[1]:.0f} µs |",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
