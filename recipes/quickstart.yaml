# GRPO in a few minutes on two CPU cores. A small chat model learns to give a sum within ten tokens, instead of starting
# a long explanation. It is evaluated on sums that it was not trained on.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:addition"}
algorithm: {prompts_per_step: 4, samples_per_prompt: 8}
rollout: {max_new_tokens: 10}
train: {steps: 4, lr: 2e-5}
eval: {every_steps: 2}
