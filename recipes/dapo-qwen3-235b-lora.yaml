# LoRA on Qwen3-235B with DAPO's loss. The source's script sets a high clip, a length penalty, an importance cap and
# sampled evaluation that never take effect there; here they do.
# Settings from SkyRL's run_megatron_dapo_qwen3_235b_a22b_lora.sh. Not yet run on its hardware.
model: {path: Qwen/Qwen3-235B-A22B-Instruct-2507}
gpus: 32
time: 4:00:00
cluster: {env: {NCCL_NVLS_ENABLE: 0}}  # the buffers of NVLS would not fit in GPU memory
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  eval: BytedTsinghua-SIA/AIME-2024
  drop_repeats: true
  max_prompt_tokens: 2048
reward_kwargs: {wrong: -1}
algorithm:
  name: dapo
  dynamic_sampling: false
  prompts_per_step: 128
  samples_per_prompt: 16
  updates_per_step: 4
  overlong_tokens: 4096
  mask_truncated: true
  importance_cap: 2
rollout: {max_new_tokens: 8192, tp: 16, gpu_memory_utilization: 0.7}
lora: {rank: 128, alpha: 128}
# One pass over the prompts, where the source allows twenty epochs.
train: {steps: 135, lr: 1e-5, tp: 4, pp: 4, ep: 8, last_stage_layers: 16, recompute: true, optimizer_on_host: true}
eval: {every_steps: 5, samples_per_prompt: 32, top_p: 0.7}
checkpoint: {keep: 3}
gates:
  - max(eval/mean@32) >= 0.675
