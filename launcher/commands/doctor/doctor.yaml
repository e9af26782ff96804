# The doctor's job. The nodes write the model into the run directory.
model: {path: model}
data: {train: "builtin:addition"}
reward: reward.py:compute_score
nodes: 1
time: "30"
retry: {crashes: 0, time_limits: 0, preemptions: 0}
algorithm: {prompts_per_step: 4, samples_per_prompt: 4}
rollout: {max_new_tokens: 16}
train: {steps: 1}
eval: {every_steps: 0}
scoring: {workers: 1}
watchdog: {minutes: 10, startup_minutes: 15}
