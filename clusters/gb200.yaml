# GB200 NVL72: Arm nodes of four GPUs, with 18 nodes in a rack's NVLink domain.
arch: aarch64
gpus_per_node: 4
gpu_memory_gib: 185
nodes_per_rack: 18
# These size a job's share of a node only when sinfo cannot.
cpus_per_node: 144
memory_gib_per_node: 850
env:
  NCCL_NVLS_ENABLE: 1  # reduce inside the NVSwitch; its buffers cost GPU memory, so the largest models set 0
  NCCL_MNNVL_ENABLE: 1  # NVLink between the nodes of a rack; the site must run the IMEX service
  NCCL_CUMEM_ENABLE: 1  # multi-node NVLink can share only memory from the cuMem allocator
  CUDA_DEVICE_MAX_CONNECTIONS: 1  # kernels start in the order given, which Megatron's overlap of collectives assumes
