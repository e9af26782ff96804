# GRPO of Qwen3.5-9B-Base's text model.
# Settings from NeMo RL's grpo-qwen3.5-9b-1n8g-megatron. Not yet run on its hardware.
extends: openmath
model: {path: Qwen/Qwen3.5-9B-Base}
gpus: 8
algorithm: {prompts_per_step: 32, samples_per_prompt: 16, updates_per_step: 1}
rollout: {tp: 4, gpu_memory_utilization: 0.7}
train: {steps: 20, lr: 5e-6, warmup_steps: 13, tp: 4, recompute: true}
gates:
  - median(train/prob_error) < 1.1
  - max(train/reward) > 0.5
