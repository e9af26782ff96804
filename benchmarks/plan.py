"""`plan`'s estimates beside NeMo RL's published speeds, and `parallelism=auto` beside layouts chosen by hand.

python -m benchmarks.plan

It needs no GPU and no network. Nothing is trained: only the search's own CPU time is measured.
"""

import contextlib
import io
import statistics
import time
from dataclasses import replace

from launcher.checks import auto_layout, fetch, shapes
from launcher.checks.plan.fit import Fit
from launcher.checks.plan.memory import GIB
from launcher.checks.plan.step_time import Timer
from launcher.config import planning
from launcher.jobs import layout

# From NeMo RL's docs/about/performance-summary.md: v0.5 for Llama and Qwen3-32B, and v0.6 for the others. Each row has
# the recipe, the cluster, the GPUs, those that only generate, vLLM's TP, the trainer's TP/PP/CP/EP, the limit on a
# sequence, the mean length of a response, and the tokens per second per GPU. One step off, half of the GPUs are taken
# to generate. Qwen3-30B-A3B on 8 + 8 GB200 is listed with EP 16, which 8 GPUs cannot have.
PUBLISHED = [
    ("llama3.1-8b", "h100", 16, 0, 1, "1/1/1/1", 4096, 1019, 1581),
    ("llama3.1-8b", "gb200", 8, 0, 1, "1/1/1/1", 4096, 1066, 3359),
    ("qwen3-32b", "h100", 32, 0, 4, "4/4/1/1", 4096, 3251, 571),
    ("qwen3-32b", "gb200", 16, 0, 1, "2/1/1/1", 4096, 3253, 1127),
    ("qwen3-30b-a3b", "h100", 32, 0, 2, "1/1/1/8", 4096, 3203, 1102),
    ("qwen3-30b-a3b", "h100", 32, 16, 2, "1/2/1/8", 4096, 3201, 1414),
    ("qwen3-30b-a3b", "gb200", 16, 0, 1, "1/1/1/16", 4096, 3199, 1910),
    ("qwen3-30b-a3b", "gb200", 16, 8, 1, "1/1/1/8", 4096, 3197, 1406),
    ("qwen3-235b", "h100", 128, 0, 16, "2/8/2/16", 8192, 5698, 58.9),
    ("qwen3-235b", "h100", 256, 0, 16, "2/8/2/16", 8192, 5713, 37.4),
    ("qwen3-235b-ahead", "h100", 256, 128, 8, "4/8/1/16", 8192, 5721, 58.7),
    ("qwen3-235b", "gb200", 64, 0, 8, "2/4/2/16", 8192, 5709, 163),
    ("qwen3-235b", "gb200", 128, 0, 8, "2/4/2/16", 8192, 5693, 67.4),
    ("qwen3-235b-ahead", "gb200", 128, 64, 8, "4/4/1/16", 8192, 5705, 85.5),
    ("deepseek-v3", "h100", 256, 0, 32, "1/16/1/16", 1536, 701, 12.1),
    ("deepseek-v3", "h100", 512, 0, 32, "1/16/1/16", 1536, 697, 7.24),
    ("deepseek-v3-ahead", "h100", 512, 256, 32, "1/16/1/16", 1536, 710, 12.8),
    ("deepseek-v3", "gb200", 128, 0, 32, "1/8/1/16", 1536, 711, 30.2),
    ("deepseek-v3", "gb200", 256, 0, 32, "1/8/1/16", 1536, 700, 16.4),
    ("deepseek-v3-ahead", "gb200", 256, 128, 16, "1/8/1/16", 1536, 708, 26.7),
]
PROMPT_TOKENS = 110  # about what the published tokens per step leave beside the responses
LONG_ANSWERS = "recipe=grpo cluster=h100 algorithm.prompts_per_step=256 rollout.max_new_tokens=8192"
BY_HAND = {
    "model.path=Qwen/Qwen3-30B-A3B gpus=16": "train.tp=2 train.ep=4 train.optimizer_on_host=true rollout.tp=4",
    "model.path=meta-llama/Llama-3.1-70B gpus=32": "train.tp=8 train.pp=2 train.recompute=true rollout.tp=8",
    "model.path=Qwen/Qwen3-8B gpus=8": "train.tp=2 train.micro_batch_tokens=2048",
}


def fit_of(arguments: str) -> Fit:
    """Return a run's estimates, on a Slurm that keeps a segment in one rack, whatever this machine's does."""
    with contextlib.redirect_stderr(io.StringIO()):
        settings = fetch.training_settings(arguments.split(), needs_data=False)
        job = layout.choose(settings, "batch")
    segment = layout.wanted_segment(settings.cluster, job.nodes, job.tasks_per_node)
    return Fit(settings, replace(job, nvlink_nodes=segment or 1), *shapes.architectures(settings))


def published() -> None:
    print("| Model | GPUs | Mode | Published | Ratio before fitting | Estimated | Ratio |\n" + "|---" * 7 + "|")
    ratios = []
    for recipe, cluster, gpus, generators, tp, sizes, limit, response, speed in PUBLISHED:
        training = " ".join(f"{key}={size}" for key, size in zip(planning.KEYS, sizes.split("/"), strict=False))
        fit = fit_of(
            f"recipe={recipe} cluster={cluster} gpus={gpus} rollout.gpus={generators} rollout.tp={tp} {training} "
            f"train.backend=megatron train.dispatcher=alltoall data.max_prompt_tokens={PROMPT_TOKENS} "
            f"rollout.max_new_tokens={limit - PROMPT_TOKENS} plan.prompt_tokens={PROMPT_TOKENS} "
            f"plan.response_tokens={response}"
        )
        timer = Timer(fit, fit.layout)
        tokens = fit.settings.algorithm.samples_per_step * (PROMPT_TOKENS + response)
        estimate = tokens / timer.step(fit.settings).seconds / gpus
        ratios.append(estimate * timer.hardware.speeds.slowdown / speed)
        model, mode = fit.settings.model.path.partition("/")[2], "one step off" if generators else "colocated"
        shown = f"{estimate:,.0f}" if estimate >= 100 else f"{estimate:.1f}"
        cells = [model, f"{gpus} {cluster.upper()}", mode, f"{speed:,}", f"{ratios[-1]:.2f}", shown]
        print(f"| {' | '.join(cells)} | {estimate / speed:.2f} |")
    middle = statistics.median(ratios)
    print(f"\nBefore fitting, the ratios go from {min(ratios):.2f} to {max(ratios):.2f}, median {middle:.2f}.\n")


def by_hand() -> None:
    for job, given in BY_HAND.items():
        fit = fit_of(f"{LONG_ANSWERS} {job} {given} rollout.gpu_memory_utilization=0.85")
        seconds = Timer(fit, fit.layout).step(fit.settings).seconds
        print(f"{job}\n  by hand: {seconds:.0f} s, {fit.memory.peak / GIB:.1f} GiB: {given}")
        automatic(f"{LONG_ANSWERS} {job}")


def automatic(arguments: str) -> None:
    started = time.process_time()
    fit = fit_of(f"{arguments} parallelism=auto")
    settings, choice = auto_layout.choose(fit)
    spent, peak = time.process_time() - started, fit.estimator.whole(settings, fit.layout.ranks).peak
    print(f"  auto: {choice.time.seconds:.0f} s, {peak / GIB:.1f} GiB: {auto_layout.describe(settings, choice)}")
    print(f"  found in {spent:.2f} s of CPU time")


if __name__ == "__main__":
    published()
    by_hand()
    for largest in ("recipe=deepseek-v3 cluster=h100 gpus=512", "recipe=deepseek-v3-dapo-math cluster=gb200 gpus=512"):
        print(largest)
        automatic(largest)
