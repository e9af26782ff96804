# On-policy distillation of a 360M model into a 135M one, on a CPU. It uses the quick start's sums.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
teacher: {path: HuggingFaceTB/SmolLM2-360M-Instruct}
data: {train: "builtin:addition"}
algorithm: {name: distillation, prompts_per_step: 16}
rollout: {max_new_tokens: 10}
train: {steps: 4, lr: 5e-5}
eval: {every_steps: 4}
