# GRPO of GLM-4.7-Flash on DAPO-Math-17k.
# Settings from NeMo RL's grpo-glm47-flash-4n8g-automodel. Not yet run on its hardware.
model: {path: zai-org/GLM-4.7-Flash}
gpus: 32
time: 4:00:00
seed: 42
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: BytedTsinghua-SIA/AIME-2024
  drop_repeats: true
  max_prompt_tokens: 2048
algorithm: {prompts_per_step: 32, samples_per_prompt: 16, updates_per_step: 16, baseline: leave_one_out, importance_cap: 2}
rollout: {max_new_tokens: 8192, tp: 4}
train: {steps: 30, lr: 1e-6, warmup_steps: 10, weight_decay: 0.1, ep: 32, recompute: true}
eval: {every_steps: 15, samples_per_prompt: 32}
gates:
  - median(train/prob_error) < 1.1
  - train/reward@30 > 0.3
  - max(eval/reward) > 0.2
  - mean(train/grad_norm) < 0.6
