# GRPO of Qwen3-32B.
# Settings from NeMo RL's grpo-qwen3-32b-4n4g and grpo-qwen3-32b-4n8g. Not yet run on its hardware.
extends: openmath
model: {path: Qwen/Qwen3-32B}
gpus: 16
time: 1:40:00
rollout: {tp: 2}
train: {steps: 10, lr: 3e-7, warmup_steps: 2, tp: 2, pp: 4}
gates:
  - median(train/prob_error) < 1.1
  - max(train/prob_error, 9..10) < 1.1
  - mean(time/step, -6..-2) < 400
per_cluster:
  h100: {gpus: 32, rollout: {tp: 4}, train: {tp: 4}}
