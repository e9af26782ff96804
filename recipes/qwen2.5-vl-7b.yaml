# GRPO of Qwen2.5-VL-7B on geometry problems with figures, for 15 epochs.
# Settings from verl's run_qwen2_5_vl-7b-megatron.sh. Not yet run on its hardware.
model: {path: Qwen/Qwen2.5-VL-7B-Instruct}
gpus: 8
time: 4:00:00
data:
  train: hiyouga/geometry3k
  eval: hiyouga/geometry3k:test
  prompt_template: "{{ prompt }} Reason between <think> and </think>, then give the answer in \\boxed{}."
reward: math_format
algorithm: {prompts_per_step: 512, samples_per_prompt: 5, updates_per_step: 4, dual_clip: 3, kl_coef: 0.01}
rollout: {max_new_tokens: 2048, gpu_memory_utilization: 0.8}
train: {steps: 60, lr: 1e-6, schedule: linear, tp: 2, micro_batch_tokens: 5120, logprob_batch_tokens: 20480}
eval: {every_steps: 5}
checkpoint: {every_steps: 20}
gates:
  - max(eval/reward) >= 0.654
