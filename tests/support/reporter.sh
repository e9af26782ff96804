#!/bin/bash
# Stands for a training run of three steps: reporter.sh REWARD [crash|stay]
if [[ $2 == stay && $RL_ATTEMPT == 1 ]]; then
    trap 'exit 75' TERM USR2
    echo ready
    while true; do sleep 0.2; done
fi
for step in 1 2 3; do
    echo "{\"step\": $step, \"train/reward\": $1, \"time/tokens_per_second_per_gpu\": ${step}00}"
done >"$RL_RUN_DIR/metrics.jsonl"
[[ $2 != crash ]]
