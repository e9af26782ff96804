# GRPO of Qwen3-4B on a game that is written for OpenEnv, whose server runs as a service in a Python of its own.
# docs/examples.md says how to make that Python, and how to play another environment.
# The settings are a starting point. Not yet run on its hardware.
model: {path: Qwen/Qwen3-4B}
gpus: 8
time: 2:00:00
services:
  game:
    command: [python, server.py, "stones:Stones", "stones:Move", "stones:Table"]
    folder: openenv
    python: ~/envs/openenv/bin/python
    ready: /health
environment: openenv/adapter.py:Session
environment_kwargs: {service: game, action_field: text, observation_field: text}
data: {train: openenv/piles.jsonl, max_prompt_tokens: 256, chat_template_kwargs: {enable_thinking: false}}
algorithm: {prompts_per_step: 32, samples_per_prompt: 16}
rollout: {max_turns: 10, max_new_tokens: 32, max_observation_tokens: 64, max_episode_tokens: 1024}
train: {steps: 100, lr: 1e-6}
gates:
  - median(train/prob_error) < 1.1
  - mean(train/turns) > 1
