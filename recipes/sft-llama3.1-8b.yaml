# SFT of Llama-3.1-8B on worked solutions, under FSDP2.
# Settings from NeMo RL's sft-llama3.1-8b-1n4g-fsdp2tp1-long. Not yet run on its hardware.
model: {path: meta-llama/Llama-3.1-8B}
gpus: 4
time: 2:10:00
data:
  train: nvidia/OpenMathInstruct-2:train_1M
  chat_template: meta-llama/Llama-3.1-8B-Instruct
algorithm: {name: sft, prompts_per_step: 512}
train: {backend: fsdp, steps: 250, lr: 2e-5, betas: [0.9, 0.98]}
gates:
  - train/loss@1 < 0.6
  - train/loss@250 < 0.36
per_cluster:
  h100: {gpus: 8}
  gb200:  # adds the source's gates for this hardware
    gates:
      - train/loss@1 < 0.6
      - train/loss@250 < 0.36
      - max(time/peak_gib) < 120
      - mean(time/step, 2..last) < 22
