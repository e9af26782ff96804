"""vLLM's own program on a CPU: `python -m trainer.devices.cpu.vllm_program serve MODEL ...`."""

import os
import sys

from trainer import devices

# The options without which the CPU's patches do not work. They come first, so that the user's own replace them.
OPTIONS = ["--enforce-eager", "--block-size=16", f"--kv-cache-memory-bytes={1 << 30}", "--dtype=float32"]
OPTIONS += ['--kernel-config={"enable_jit_warmup": false}', "--distributed-executor-backend=uni"]

# The engine's process imports this module again, and needs the patches too.
if __name__ in ("__main__", "__mp_main__"):
    devices.select("cpu", threads=len(os.sched_getaffinity(0)))

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    if sys.argv[1:2] == ["serve"]:
        first = next((index for index, word in enumerate(sys.argv[1:], 1) if word.startswith("-")), len(sys.argv))
        sys.argv[first:first] = OPTIONS
    main()
