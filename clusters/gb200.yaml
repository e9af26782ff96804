# GB200 NVL72: Arm nodes of four GPUs, with 18 nodes in a rack's NVLink domain.
arch: aarch64
gpus_per_node: 4
gpu_memory_gib: 185
compute_capability: 10.0
nodes_per_rack: 18
# These are used to size a job on part of a node, if sinfo cannot tell the node's size.
cpus_per_node: 144
memory_gib_per_node: 850
env:
  # Reduce inside the NVSwitch. Its buffers cost GPU memory, so the largest models set 0. On nodes without an NVSwitch,
  # or whose driver has no multicast support, set 2: NCCL then uses it only where it is available.
  NCCL_NVLS_ENABLE: 1
  # Use NVLink between the nodes of a rack, for which the site must run the IMEX service. With 1, even a job on one node
  # would need an IMEX channel.
  NCCL_MNNVL_ENABLE: 2
  NCCL_CUMEM_ENABLE: 1  # multi-node NVLink can share only memory from the cuMem allocator
