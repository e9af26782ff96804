# SFT of a small chat model on a CPU. It learns to reply to a sum with only the number.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:addition"}
algorithm: {name: sft, prompts_per_step: 16}
train: {steps: 6, lr: 5e-5}
eval: {every_steps: 3}
