# GRPO of Kimi-K2-Instruct, read from its FP8 release, like deepseek-v3 but in a layout that was chosen with `plan`.
# The settings are a starting point. Not yet run on its hardware.
extends: deepseek-v3
model: {path: moonshotai/Kimi-K2-Instruct}
gpus: 256
train: {ep: 32}
per_cluster:
  h100: {gpus: 512, rollout: {tp: 64}}
  gh200: {gpus: 512, rollout: {tp: 64}}
