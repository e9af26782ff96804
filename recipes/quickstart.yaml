# A few minutes on two CPU cores: a small chat model learns to answer sums, and is tested on ones it never saw.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:addition"}
algorithm: {prompts_per_step: 4, samples_per_prompt: 8}
rollout: {max_new_tokens: 6}
train: {steps: 10, lr: 2e-5}
