# GRPO of Qwen3-4B on GSM8K, with a tool that runs the model's Python in an Apptainer container. docs/examples.md says
# how to build the image, and what the container protects against.
# The settings are a starting point. Not yet run on its hardware.
model: {path: Qwen/Qwen3-4B}
gpus: 8
time: 4:00:00
environment: tools/python_in_apptainer.py:Interpreter
environment_kwargs: {image: ~/images/python, seconds: 10, memory_mib: 1024, output_bytes: 4000}
reward: math
data:
  train: openai/gsm8k
  eval: openai/gsm8k
  prompt_template: "{{ prompt }}\nUse Python for the arithmetic, and put the final answer in \\boxed{}."
  max_prompt_tokens: 1024
scoring: {timeout_seconds: 90}   # more than a container's start and `seconds` together
algorithm: {prompts_per_step: 128, samples_per_prompt: 8, kl_coef: 0.001}
rollout: {max_turns: 5, max_new_tokens: 2048, max_observation_tokens: 512, max_episode_tokens: 6144, concurrent_episodes: 64}
train: {steps: 100, lr: 1e-6}
eval: {every_steps: 20}
gates:
  - median(train/prob_error) < 1.1
  - mean(train/turns) > 1
