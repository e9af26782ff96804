# GRPO of Qwen3-30B-A3B.
# Settings from NeMo RL's grpo-qwen3-30ba3b-8n4g-megatron. Not yet run on its hardware.
extends: openmath
model: {path: Qwen/Qwen3-30B-A3B}
gpus: 32
cluster: {env: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:False"}}
rollout: {tp: 2, gpu_memory_utilization: 0.7}
train: {steps: 30, lr: 3e-7, warmup_steps: 50, tp: 2, pp: 2, ep: 2, dispatcher: allgather, freeze_router: true}
gates:
  - median(train/prob_error) < 1.1
  - train/reward@30 > 0.43
per_cluster:
  h100: {train: {ep: 8}}
  gb200:  # adds the source's gates for this hardware
    gates:
      - median(train/prob_error) < 1.1
      - train/reward@30 > 0.43
      - mean(time/step, -6..-2) < 300
