# A short SFT that shows a small chat model how to call the calculator. `small-calculator` continues from its result.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: "builtin:calculator", tools_in_prompt: true}
algorithm: {name: sft, prompts_per_step: 4}
train: {steps: 2, lr: 1e-4}
eval: {every_steps: 0}
