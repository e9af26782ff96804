# Ten steps of each recipe for which NVIDIA publishes a speed. It has not been run on its hardware.
# The speeds are from NeMo RL's docs/about/performance-summary.md: GRPO with Megatron in bfloat16 on
# OpenMathInstruct-2, as means of five steps.
version: 1
runs:
  - recipe: llama3.1-8b
    settings: {train.steps: 10, gates: [median(train/prob_error) < 1.1]}
    published:
      h100: {tokens_per_second_per_gpu: 1581, source: "NeMo RL v0.5, 16 H100; Megatron, not FSDP2"}
      gb200: {tokens_per_second_per_gpu: 3359, source: "NeMo RL v0.5, 8 GB200; Megatron, not FSDP2"}
  - recipe: qwen3-30b-a3b
    settings: {train.steps: 10, gates: [median(train/prob_error) < 1.1]}
    published:
      h100: {tokens_per_second_per_gpu: 1102, source: "NeMo RL v0.6, 32 H100; another layout"}
      gb200: {tokens_per_second_per_gpu: 1910, source: "NeMo RL v0.6, 16 GB200; another layout"}
  - recipe: qwen3-32b
    published:
      h100: {tokens_per_second_per_gpu: 571, source: "NeMo RL v0.5, 32 H100"}
      gb200: {tokens_per_second_per_gpu: 1127, source: "NeMo RL v0.5, 16 GB200; another layout"}
  - recipe: qwen3-235b
    published:
      h100: {tokens_per_second_per_gpu: 58.9, source: "NeMo RL v0.6, 128 H100"}
      gb200: {tokens_per_second_per_gpu: 163, source: "NeMo RL v0.6, 64 GB200"}
  - recipe: qwen3-235b-ahead
    published:
      h100: {tokens_per_second_per_gpu: 58.7, source: "NeMo RL v0.6, 256 H100"}
      gb200: {tokens_per_second_per_gpu: 85.5, source: "NeMo RL v0.6, 128 GB200"}
  - recipe: deepseek-v3
    published:
      h100: {tokens_per_second_per_gpu: 12.1, source: "NeMo RL v0.6, 256 H100"}
      gb200: {tokens_per_second_per_gpu: 30.2, source: "NeMo RL v0.6, 128 GB200"}
  - recipe: deepseek-v3-ahead
    published:
      h100: {tokens_per_second_per_gpu: 12.8, source: "NeMo RL v0.6, 512 H100"}
      gb200: {tokens_per_second_per_gpu: 26.7, source: "NeMo RL v0.6, 256 GB200"}
