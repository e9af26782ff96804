# GRPO with a tool, on a CPU. The products are too large for the model to know, so it has to call the calculator.
# Start it from the result of `small-calculator-sft`, with model.path=runs/NAME/hf.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
tools: [tools/calculator.py:calculator]
data: {train: "builtin:multiplication", tools_in_prompt: true}
algorithm: {prompts_per_step: 4, samples_per_prompt: 6}
rollout: {max_turns: 2, max_new_tokens: 48, max_observation_tokens: 32}
train: {steps: 4, lr: 1e-5}
eval: {every_steps: 4}
