# GRPO of Qwen3.5-35B-A3B-Base on geometry problems with figures.
# Settings from NeMo RL's vlm_grpo-qwen3.5-35ba3b-geo3k-2n8g-megatron-ep16. Not yet run on its hardware.
extends: qwen3.5-35b-a3b
model: {vision: always}  # so that `plan` counts the vision encoder before the rows are downloaded
data:
  train: hiyouga/geometry3k
  eval: hiyouga/geometry3k:test
  max_prompt_tokens: 1024
  prompt_template: "{{ prompt }} Reason between <think> and </think>, then give the answer in \\boxed{}."
algorithm: {kl_coef: 0, importance_cap: 2}
rollout: {max_new_tokens: 2048}
train: {lr: 1e-6, warmup_steps: 10, weight_decay: 0.1}
plan: {image_share: 0.25}
gates:
  - median(train/prob_error) < 1.1
