"""The stages, in the order in which they run.

A stage is a module with `CASES`, which maps names to functions. Each function takes the `Machine` and returns the
metrics of its line. The case fails if they include a list of `problems` that is not empty.
"""

STAGES = {name: f"{__name__}.{name}" for name in ("gradients", "training", "offload", "profile", "switches")}
