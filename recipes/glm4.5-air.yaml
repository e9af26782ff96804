# GRPO of GLM-4.5-Air, in a layout that was chosen with `plan`.
# The settings are a starting point. Not yet run on its hardware.
extends: openmath
model: {path: zai-org/GLM-4.5-Air}
gpus: 32
algorithm: {prompts_per_step: 32, samples_per_prompt: 16, updates_per_step: 1, importance_cap: 2}
rollout: {tp: 4}
train: {steps: 30, lr: 5e-7, warmup_steps: 10, pp: 4, ep: 8, recompute: true, freeze_router: true}
gates:
  - median(train/prob_error) < 1.1
per_cluster:
  h100: {gpus: 64, rollout: {tp: 8}}
  gh200: {gpus: 64, rollout: {tp: 8}}
