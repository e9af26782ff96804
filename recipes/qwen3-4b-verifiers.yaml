# GRPO of Qwen3-4B on a task set that is written for verifiers, which plays it as a service in a Python of its own.
# docs/examples.md says how to make that Python, and how to play another task set.
# The settings are a starting point. Not yet run on its hardware.
model: {path: Qwen/Qwen3-4B}
gpus: 8
time: 2:00:00
services:
  verifiers:
    command: [python, server.py, stock]
    folder: verifiers
    python: ~/envs/verifiers/bin/python
    ready: /health
agent: verifiers/agent.py:run
data: {train: verifiers/tasks.jsonl, max_prompt_tokens: 512}
algorithm: {prompts_per_step: 32, samples_per_prompt: 8}
# verifiers starts a process for each episode.
rollout: {max_turns: 5, max_new_tokens: 1024, max_episode_tokens: 4096, concurrent_episodes: 16}
train: {steps: 50, lr: 1e-6}
gates:
  - median(train/prob_error) < 1.1
  - mean(train/turns) > 1
