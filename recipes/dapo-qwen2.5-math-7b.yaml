# DAPO of Qwen2.5-Math-7B, on Megatron for its context parallelism.
# Settings from NeMo RL's dapo-qwen2.5-7b-16n4g-fsdp2cp2. Not yet run on its hardware.
model: {path: Qwen/Qwen2.5-Math-7B, max_positions: 16384}
gpus: 64
time: 4:00:00
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: BytedTsinghua-SIA/AIME-2024
  drop_repeats: true
  max_prompt_tokens: 2048
reward_kwargs: {wrong: -1}
algorithm:
  name: dapo
  prompts_per_step: 512
  prompts_per_round: 1536
  samples_per_prompt: 16
  updates_per_step: 16
  overlong_tokens: 2048
rollout: {max_new_tokens: 14336, tp: 2, gpu_memory_utilization: 0.7, vllm: {enforce_eager: true}}
train: {steps: 20, lr: 1e-6, warmup_steps: 10, weight_decay: 0.1, cp: 2}
eval: {every_steps: 20, samples_per_prompt: 32}
gates:
  - median(train/prob_error) < 1.1
  - max(train/prob_error, 19..20) < 1.05
  - train/reward@20 > -0.45
per_cluster:
  h100: {train: {tp: 2}}
