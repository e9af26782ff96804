# Nodes of eight H100 SXM, joined by NVLink inside a node and by the network between nodes.
arch: x86_64
gpus_per_node: 8
gpu_memory_gib: 79.6
# A DGX H100. These size a job's share of a node only when sinfo cannot.
cpus_per_node: 112
memory_gib_per_node: 1900
env:
  NCCL_NVLS_ENABLE: 1  # reduce inside the NVSwitch; its buffers cost GPU memory, so the largest models set 0
  CUDA_DEVICE_MAX_CONNECTIONS: 1  # kernels start in the order given, which Megatron's overlap of collectives assumes
