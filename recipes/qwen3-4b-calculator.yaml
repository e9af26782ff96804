# GRPO of Qwen3-4B on GSM8K, in episodes of several turns with a calculator.
# Settings from verl's run_qwen3-4b_gsm8k_multiturn. Not yet run on its hardware.
model: {path: Qwen/Qwen3-4B}
gpus: 8
time: 4:00:00
tools: [tools/calculator.py:calculator]
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  prompt_template: "{{ prompt }}\nUse the calculator for the arithmetic, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
algorithm: {prompts_per_step: 256, samples_per_prompt: 16, kl_coef: 0.001}
rollout: {max_turns: 5, max_new_tokens: 2048, max_observation_tokens: 64, max_episode_tokens: 4096}
train: {steps: 100, lr: 1e-6}
eval: {every_steps: 20}
gates:
  - median(train/prob_error) < 1.1
  - mean(train/turns) > 1
