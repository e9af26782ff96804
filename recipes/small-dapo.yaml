# The quick start's task with DAPO, on a CPU. Dynamic sampling replaces the sums that are always or never solved.
extends: quickstart
algorithm: {name: dapo, max_rounds: 3}
