# GRPO of DeepSeek-V3 on DAPO-Math-17k, with responses of up to 14k tokens.
# Settings from NeMo RL's grpo-dapomath17k-dsv3-32n4g-megatron. Not yet run on its hardware.
extends: deepseek-v3
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: BytedTsinghua-SIA/AIME-2024
  drop_repeats: true
  max_prompt_tokens: 2048
  prompt_template: null  # the rows already contain the instruction
rollout: {max_new_tokens: 14336}
train: {warmup_steps: 13, weight_decay: 0.01, tp: 4, cp: 4}
eval: {samples_per_prompt: 32}
gates:
  - min(train/prob_error) < 1.05
  - max(train/reward) > 0.4
per_cluster:
  gb200:  # adds the source's gates for this hardware
    gates:
      - min(train/prob_error) < 1.05
      - max(train/reward) > 0.4
      - mean(time/step, -6..-2) < 1000
