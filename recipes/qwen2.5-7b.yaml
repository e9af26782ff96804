# GRPO of Qwen2.5-7B-Instruct.
# Settings from NeMo RL's grpo-qwen2.5-7b-instruct-4n4g-megatron. Not yet run on its hardware.
extends: openmath
model: {path: Qwen/Qwen2.5-7B-Instruct}
gpus: 16
time: 0:40:00
rollout: {tp: 2}
train: {steps: 30, lr: 5e-6, warmup_steps: 50}
gates:
  - median(train/prob_error) < 1.1
  - max(train/prob_error, 29..30) < 1.1
  - mean(train/reward) > 0.56
per_cluster:
  h100: {train: {tp: 2}}
  gb200:  # adds the source's gates for this hardware
    gates:
      - median(train/prob_error) < 1.1
      - max(train/prob_error, 29..30) < 1.1
      - mean(train/reward) > 0.56
      - mean(time/step, 2..last) < 60
