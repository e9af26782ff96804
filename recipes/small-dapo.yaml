# The quick start's task under DAPO, on a CPU. Sums that the model always or never gets are replaced by others.
extends: quickstart
algorithm: {name: dapo, max_rounds: 3}
