"""Sizes that bound the memory of both engines. `plan` needs them too, without torch."""

from trainer.config import Config

GPU_TOKENS, CPU_TOKENS = 4096, 1024  # in a micro-batch by default, before `train.cp`
CHUNK_LOGITS = 1 << 26  # that the head computes at a time
KEYS_PER_TOKEN = 8  # each answer has a copy of its prompt's keys, and so many of them weigh as much as a token
ENGINE_TOKENS = 8192  # in one of vLLM's steps on a GPU. Its workspace for experts grows with them
ENGINE_SEQUENCES = range(256, 1025)  # the fewest leaves room for an evaluation that is larger than a training step


def engine_batch(config: Config, replicas: int, length: int) -> tuple[int, int]:
    """Return the most tokens and the most sequences in one of vLLM's steps on a GPU.

    `length` is that of the longest sequence. The user's own `rollout.vllm` values win.
    """
    given, algorithm = config.rollout.vllm, config.algorithm
    wanted = -(-algorithm.round_prompts * algorithm.samples_per_prompt // replicas)
    sequences = (
        ENGINE_SEQUENCES[-1] if config.eval.only else min(max(wanted, ENGINE_SEQUENCES[0]), ENGINE_SEQUENCES[-1])
    )
    whole_prompts = given.get("enable_chunked_prefill") is False or given.get("disable_chunked_mm_input")
    tokens = given.get("max_num_batched_tokens") or max(
        ENGINE_TOKENS, given.get("max_num_seqs", 0), length if whole_prompts else 0
    )
    return tokens, given.get("max_num_seqs") or min(sequences, tokens)
