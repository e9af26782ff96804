# A few minutes on two CPU cores: a small chat model learns to give a sum within ten tokens, instead of starting on a
# long explanation. It is tested on sums that it never saw.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:addition"}
algorithm: {prompts_per_step: 4, samples_per_prompt: 8}
rollout: {max_new_tokens: 10}
train: {steps: 4, lr: 2e-5}
eval: {every_steps: 2}
