# GRPO of Qwen3.5-35B-A3B-Base's text model.
# Settings from NeMo RL's grpo-qwen3.5-35ba3b-2n8g-megatron-ep16. Not yet run on its hardware.
extends: openmath
model: {path: Qwen/Qwen3.5-35B-A3B-Base}
gpus: 16
algorithm: {prompts_per_step: 32, samples_per_prompt: 16, updates_per_step: 1}
rollout: {tp: 8}
train: {steps: 20, lr: 5e-6, warmup_steps: 13, ep: 16, dispatcher: allgather, recompute: true, freeze_router: true}
gates:
  - median(train/prob_error) < 1.1
  - max(train/reward) > 0.5  # from the source's variant with tensor and context parallelism
