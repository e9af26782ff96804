# GRPO with the default settings, which are sized for GPUs. Set model.path and data.train.
algorithm: {name: grpo}
