# The full-size recipes without tools, environments or judges, each judged by its own gates.
# It has not been run on its hardware.
version: 1
runs:
  - qwen2.5-7b
  - llama3.1-8b
  - dapo-qwen2.5-math-7b
  - sft-llama3.1-8b
  - sft-llama3.1-70b
  - distill-qwen3-32b-to-4b
  - qwen2.5-vl-7b
  - qwen3-vl-8b
  - qwen3.5-9b
  - gemma3-27b
  - gpt-oss-20b
  - qwen3-30b-a3b
  - gspo-qwen3-30b-a3b
  - qwen3-32b
  - qwen3.5-35b-a3b
  - qwen3.5-35b-a3b-geometry
  - glm4.7-flash
  - glm4.5-air
  - qwen3-235b
  - qwen3-235b-ahead
  - dapo-qwen3-235b-lora
  - deepseek-v3
  - deepseek-v3-ahead
  - deepseek-v3-dapo-math
  - kimi-k2
