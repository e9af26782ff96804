# On a CPU, a small chat model learns to reply to a sum with the number alone.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:addition"}
algorithm: {name: sft, prompts_per_step: 16}
train: {steps: 6, lr: 5e-5}
eval: {every_steps: 3}
