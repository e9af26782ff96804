# GRPO of Qwen3-VL-8B on geometry problems with figures, for 15 epochs.
# Settings from verl's run_qwen3_vl-8b-megatron.sh. Not yet run on its hardware.
model: {path: Qwen/Qwen3-VL-8B-Instruct}
gpus: 8
time: 4:00:00
data:
  train: hiyouga/geometry3k
  eval: hiyouga/geometry3k:test
  prompt_template: "{{ prompt }} Reason between <think> and </think>, then give the answer in \\boxed{}."
reward: math_format
algorithm: {prompts_per_step: 512, samples_per_prompt: 5, updates_per_step: 4, dual_clip: 3, kl_coef: 0.01}
rollout: {max_new_tokens: 2048, tp: 4, gpu_memory_utilization: 0.7}
train: {steps: 60, lr: 1e-6, tp: 2, pp: 2, cp: 2, recompute: true}
eval: {every_steps: 5}
checkpoint: {every_steps: 20}
plan: {image_share: 0.25}
gates:
  - median(train/prob_error) < 1.1
