# ---- Reads the allocation that Slurm has given this job. ----

rl_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
rl_step_options=()

value() { [[ $2 =~ [[:space:]]$1\ *=\ ?([^[:space:]]*) ]] && echo "${BASH_REMATCH[1]}"; }

# Read the job's record into rl_info, and its end time. This waits for the controller.
look_at_job() {
    insist scontrol show job "$rl_job"
    read_job "$rl_answer"
}

# The first line is skipped, because the job's name in it can be any text.
read_job() {
    local end times
    rl_info=$'\n'${1#*$'\n'}
    # The script runs on for a moment after Slurm has suspended the job, which will continue as it is.
    rl_info=${rl_info/JobState=SUSPENDED/JobState=RUNNING}
    end=$(value EndTime "$rl_info")
    [[ ! $end =~ ^[0-9]+$ ]] || rl_end_time=$end
    # Once the job runs again, SuspendTime is the time at which it continued.
    times="$(value SuspendTime "$rl_info") - $(value StartTime "$rl_info") - $(value SecsPreSuspend "$rl_info")"
    [[ ! $times =~ ^[0-9]+(\ -\ [0-9]+){2}$ ]] || note_suspension $((times))
}

place_ranks() {
    insist scontrol show hostnames "$SLURM_JOB_NODELIST"
    mapfile -t -n "$rl_nodes" rl_hosts <<<"$rl_answer"
    # Use the first node's address, because its name may not resolve.
    MASTER_ADDR=127.0.0.1
    if ((rl_nodes > 1)); then
        insist scontrol show node "${rl_hosts[0]}"
        MASTER_ADDR=$(value NodeAddr "$rl_answer") || MASTER_ADDR=${rl_hosts[0]}
    fi
    rl_node_cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d '(' -f 1 | sort -n | head -n 1)
    [[ -z ${rl_one_thread:-} && $SLURM_HINT != nomultithread ]] || count_only_cores
    look_at_job
    fit_step
}

# Slurm counts a job's threads, but a step that uses one thread of each core can have only as many CPUs as there are cores.
count_only_cores() {
    local cpus threads
    insist scontrol show node "${rl_hosts[0]}"
    cpus=$(value CPUEfctv "$rl_answer") && threads=$(value ThreadsPerCore "$rl_answer") || return 0
    ((rl_node_cpus <= cpus / threads)) || rl_node_cpus=$((cpus / threads))
}

# Run a command once on each of the job's nodes, beside the ranks.
on_each_node() {
    exec srun --overlap --export=ALL --nodes="$rl_nodes" --ntasks="$rl_nodes" --ntasks-per-node=1 --cpus-per-task=1 \
        --kill-on-bad-exit=0 --wait=0 --job-name=clean-up "--nodelist=$(IFS=, && echo "${rl_hosts[*]}")" "$@"
}
