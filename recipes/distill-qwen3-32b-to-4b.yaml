# On-policy distillation of Qwen3-32B into Qwen3-4B-Base, on Megatron for its context parallelism.
# Settings from NeMo RL's distillation-qwen3-32b-to-4b-base-2n4g-fsdp2tp1-long. Not yet run on its hardware.
model: {path: Qwen/Qwen3-4B-Base}
teacher: {path: Qwen/Qwen3-32B, top_k: 64}
gpus: 8
time: 4:00:00
data:
  train: agentica-org/DeepScaleR-Preview-Dataset
  eval: HuggingFaceH4/aime_2024
  prompt_template: "{{ prompt }}\nWork it out step by step, and put the final answer in \\boxed{}."
algorithm: {name: distillation, prompts_per_step: 64}
rollout: {max_new_tokens: 19456}
train: {steps: 100, lr: 2e-5, warmup_steps: 10, tp: 2, cp: 2, recompute: true}
eval: {every_steps: 50, samples_per_prompt: 16}
gates:
  - train/loss@1 < 1.5
  - train/loss@100 < 0.25
  - eval/accuracy@100 > 0.2
per_cluster:
  gb200:  # adds the source's gates for this hardware
    gates:
      - train/loss@1 < 1.5
      - train/loss@100 < 0.25
      - eval/accuracy@100 > 0.2
      - mean(time/step, -6..-2) < 1600
