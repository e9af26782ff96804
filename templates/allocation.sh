# ---- Reads the allocation that Slurm has given this job. ----

rl_job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
rl_step_options=()

# Run `scontrol show`, with retries, because a busy controller drops some calls.
show() {
    local try
    for try in 1 2 3; do
        SLURM_TIME_FORMAT=%s timeout 30 scontrol show "$@" && return 0
        sleep "0.$try"
    done
}
value() { [[ $2 =~ [[:space:]]$1\ *=\ ?([^[:space:]]*) ]] && echo "${BASH_REMATCH[1]}"; }

# Read the job's record into rl_info. The first line is skipped, because the job's name in it can be any text.
look_at_job() { rl_info=$(show job "$rl_job" | tail -n +2); }

read_end_time() {
    local end
    look_at_job
    end=$(value EndTime "$rl_info")
    [[ $end =~ ^[0-9]+$ ]] && rl_end_time=$end
}

place_ranks() {
    mapfile -t rl_hosts < <(show hostnames "$SLURM_JOB_NODELIST" | head -n "$rl_nodes")
    # Use the first node's address, because its name may not resolve.
    MASTER_ADDR=127.0.0.1
    ((rl_nodes == 1)) || MASTER_ADDR=$(value NodeAddr "$(show node "${rl_hosts[0]}")") || MASTER_ADDR=${rl_hosts[0]}
    rl_node_cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | cut -d '(' -f 1 | sort -n | head -n 1)
    read_end_time
    fit_step
}
