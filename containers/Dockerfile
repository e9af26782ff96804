# The nodes' image, for x86-64 or Arm. Build it from the project's root; docs/containers.md has the commands.
ARG BASE=python:3.12-slim-trixie
FROM ${BASE}

RUN --mount=type=bind,target=/opt/source,rw /opt/source/containers/install.sh

ENV PATH=/opt/slurm-rl/bin:$PATH
# enroot and Docker add the node's NVIDIA driver only to an image that asks for it. `compute` brings libcuda and the
# IMEX channels of multi-node NVLink, and `utility` brings NVML and nvidia-smi.
ENV NVIDIA_VISIBLE_DEVICES=all
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
