# GRPO of Qwen2.5-7B-Instruct on open-ended prompts. Qwen3-32B grades each group, and is served by vLLM inside the job, on
# two GPUs of each node. The settings are a starting point. Not yet run on its hardware.
model: {path: Qwen/Qwen2.5-7B-Instruct}
nodes: 2
time: 4:00:00
services:
  judge:
    command:
      - vllm
      - serve
      - Qwen/Qwen3-32B
      - --served-model-name=judge
      - --host=127.0.0.1
      - --port={port}
      - --tensor-parallel-size=2
      - --max-model-len=16384
      - '--default-chat-template-kwargs={"enable_thinking": false}'
      - '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}'
    ready: /health
    gpus: 2
    start_minutes: 30
reward: rewards/judge.py:grade
data:
  train: trl-lib/ultrafeedback-prompt
  max_prompt_tokens: 2048
rollout: {max_new_tokens: 1024}
scoring: {concurrency: 32, timeout_seconds: 300}
algorithm: {prompts_per_step: 192, samples_per_prompt: 8, kl_coef: 0.001}
train: {steps: 100, lr: 1e-6}
gates:
  - median(train/prob_error) < 1.1
  - mean(train/reward) > 0
