# The base of the GRPO recipes on OpenMathInstruct-2. Set model.path.
# Settings from NeMo RL's grpo_math_1B.
time: 4:00:00
seed: 42
data:
  train: nvidia/OpenMathInstruct-2:train_1M
  prompt_template: "{{ prompt }}\nWork it out step by step, and put the final answer in \\boxed{}."
  max_prompt_tokens: 512
algorithm: {prompts_per_step: 64, samples_per_prompt: 32, updates_per_step: 4, baseline: leave_one_out, kl_coef: 0.01}
rollout: {max_new_tokens: 3584}
