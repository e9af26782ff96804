# Nothing but the defaults, which are sized for GPUs. Give model.path and data.train.
algorithm: {name: grpo}
