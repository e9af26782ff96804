# On a CPU, a 135M model learns from a 360M one, on its own answers to the quick start's sums.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: "builtin:addition"}
algorithm: {name: distillation, prompts_per_step: 16}
rollout: {max_new_tokens: 10}
train: {steps: 4, lr: 5e-5}
eval: {every_steps: 4}
