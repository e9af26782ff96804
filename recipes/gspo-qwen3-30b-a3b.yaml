# GSPO of Qwen3-30B-A3B with a trained router, four updates per step and routing replay.
# The clips and the number of updates are those of the GSPO paper. Not yet run on its hardware.
extends: qwen3-30b-a3b
algorithm: {loss: gspo, updates_per_step: 4, baseline: mean, kl_coef: 0}
train: {steps: 100, lr: 1e-6, warmup_steps: 10, freeze_router: false, routing_replay: trainer}
gates:
  - median(train/prob_error) < 1.1
per_cluster:
  gb200:
    gates:
      - median(train/prob_error) < 1.1
