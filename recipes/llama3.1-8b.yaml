# GRPO of Llama-3.1-8B-Instruct, under FSDP2.
# Settings from NeMo RL's grpo-llama3.1-8b-instruct-4n4g-fsdp2tp1-long. Not yet run on its hardware.
extends: openmath
model: {path: meta-llama/Llama-3.1-8B-Instruct}
gpus: 16
train: {backend: fsdp, steps: 500, lr: 3e-7, warmup_steps: 13}
gates:
  - median(train/prob_error) < 1.1
  - max(train/prob_error, 99..100) < 1.1
