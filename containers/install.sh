#!/usr/bin/env bash
# Installs what a GPU node needs into a Debian image that has Python 3.12 with its headers.
# The Dockerfile and the Apptainer definition both run it, as root, in a copy of the project.
set -euo pipefail
cd "$(dirname "$0")/.."

# A rootless build may have no user or group but root. Then apt cannot change to its own user, and groupadd cannot
# make the group that libibverbs1 asks for.
apt=(apt-get -o APT::Sandbox::User=root)
getent group rdma >/dev/null || echo 'rdma:x:900:' >>/etc/group

# Triton builds its launcher with cc, and FlashInfer builds its kernels with g++. NCCL reaches InfiniBand and RoCE
# through libibverbs, whose drivers for the network cards are in ibverbs-providers.
"${apt[@]}" update -qq
DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -qy --no-install-recommends \
    gcc g++ libc6-dev libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 libnuma1
apt-get clean
rm -rf /var/lib/apt/lists/*

installer=$(mktemp -d)
python3.12 -m venv "$installer"
"$installer/bin/pip" install --quiet --no-cache-dir --constraint requirements.lock uv

# The lock file also lists the development tools, so it only chooses the versions here. The image is read-only when
# it runs, and without bytecode every rank would compile the engines again at every start.
python3.12 -m venv --without-pip /opt/slurm-rl
"$installer/bin/uv" pip install --no-cache --python /opt/slurm-rl/bin/python --compile-bytecode \
    --only-binary :all: --no-binary slurm-rl --constraints requirements.lock '.[train,wandb,mlflow]'
rm -rf "$installer"
