# This machine, without Slurm: its GPUs if it has any, or else its CPU.
scheduler: local
device: auto
env:
  NCCL_NVLS_ENABLE: 0  # workstations have no NVSwitch for NCCL to reduce in
