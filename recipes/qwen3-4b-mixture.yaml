# GRPO of Qwen3-4B on a mixture: three parts of GSM8K with the `math` reward, and one part of open-ended prompts that a
# judge grades. Serve the judge yourself, and set data.train.chat.reward_kwargs.url to its address. If it needs a key,
# export JUDGE_API_KEY. The settings are a starting point. Not yet run on its hardware.
model: {path: Qwen/Qwen3-4B}
gpus: 8
time: 4:00:00
data:
  train:
    - path: openai/gsm8k
      name: math
      weight: 3
      prompt_template: "{{ prompt }}\nWork it out step by step, and put the final answer in \\boxed{}."
      max_prompt_tokens: 512
      max_new_tokens: 3072
    - path: trl-lib/ultrafeedback-prompt
      name: chat
      weight: 1
      reward: rewards/judge.py:grade
      reward_kwargs: {url: "http://localhost:8000/v1", model: Qwen/Qwen3-32B}
      chat_template_kwargs: {enable_thinking: false}
      max_prompt_tokens: 2048
      max_new_tokens: 1024
  eval:
    - {path: openai/gsm8k, name: math}
scoring: {concurrency: 32, calls_per_minute: 600, timeout_seconds: 120}
algorithm: {prompts_per_step: 256, samples_per_prompt: 8, kl_coef: 0.001}
train: {steps: 100, lr: 1e-6}
eval: {every_steps: 20}
gates:
  - median(train/prob_error) < 1.1
  - mean(train/chat/reward) > 0
