# ---- One attempt: start the ranks, warn them of the time limit, and record how they ended. ----

now() { printf '%(%s)T' -1; }

# Record whether the attempt made progress, which means that it wrote a checkpoint. After a crash the checkpoint must
# also have a new name: otherwise a program that saves as it crashes would be retried for ever.
record_progress() {
    local new
    new=$(find "$rl_run/checkpoints/" -mindepth 1 -maxdepth 1 -newer "$1/began" ! -name '.*' ! -name 'damaged-*' \
        -printf '%f\n' 2>/dev/null)
    [[ ! $rl_cause =~ ^(crash|hang|reward_outage)$ ]] || new=$(grep -vxFf "$1/began" <<<"$new")
    [[ -z $new ]] || record "$1" progress=yes
}

# If the script holds a secret, make this shell's new files private too: the ranks' output may quote the secret.
match_privacy() { [[ $(stat -c %a "$rl_run/job.sbatch") != 600 ]] || umask 077; }

# Create the attempt's folder and log. If two jobs begin at once, only one can move its folder into place.
open_attempt() {
    local number draft=$rl_run/attempts/.$rl_job
    printf -v number %04d $((10#0${rl_previous##*/} + 1))
    reserve_space
    rl_attempt=$rl_run/attempts/$number rl_log=$rl_run/logs/attempt-$number.log rl_started=$(now)
    rm -rf "$draft"
    [[ -z ${rl_service_gpus-} ]] || set -- "$@" "service_gpus=$((rl_nodes * rl_service_gpus))"
    mkdir -p "$draft" "$rl_run/logs" "$rl_run/checkpoints" &&
        find "$rl_run/checkpoints/" -mindepth 1 -maxdepth 1 -printf '%f\n' >"$draft/began" &&
        record "$draft" "job=$rl_job" "start=$rl_started" "ranks=$WORLD_SIZE" "$@" && mv -T "$draft" "$rl_attempt" || exit 1
    (match_privacy && true >>"$rl_log")
    exec >>"$rl_log" 2>&1
    hold_folder
    export RL_RUN_DIR=$rl_run RL_ATTEMPT_DIR=$rl_attempt RL_ATTEMPT=$((10#$number))
    say "attempt $RL_ATTEMPT, job $rl_job, $WORLD_SIZE rank(s)"
}

# Print a free port below the kernel's ephemeral range, which starts at 9000 on some nodes.
free_port() {
    local low used port try
    read -r low _ < <(on_first_node cat /proc/sys/net/ipv4/ip_local_port_range)
    ((low > 4096)) || low=32768
    used=$(on_first_node cat /proc/net/tcp /proc/net/tcp6 2>/dev/null)
    for try in {1..100}; do
        port=$(($(cksum <<<"$rl_job $try" | cut -d ' ' -f 1) % (low / 2) + low / 2))
        [[ $used == *$(printf ':%04X ' "$port")* ]] || break
    done
    echo "$port"
}

publish_limits() {
    printf '%s\n' "end_time=$(deadline)" "grace=$rl_grace" >"$rl_attempt/.limits" && mv "$rl_attempt/.limits" "$rl_attempt/limits"
}

time_is_short() {
    [[ $rl_end_time$rl_budget_end ]] || return 1
    local end lead
    end=$(deadline) && lead=$(((end - rl_started) / 5))
    ((lead < rl_warning_seconds)) || lead=$rl_warning_seconds
    (($(now) + lead >= end))
}

# Ask the ranks to save and exit. A signal reaches every process of the step, and ends those that do not expect it,
# so it is sent only if the program has not said that it watches for the file.
warn() {
    [[ -z $rl_warned ]] || return 0
    rl_warned=$(which_limit "$1")
    say "asking the ranks to stop ($rl_warned)"
    true >"$rl_attempt/stop" && [[ -e $rl_attempt/watches-stop ]] || kill -USR2 "$rl_step"
}

# Record how the attempt ended, and decide what comes next. This runs as a trap, in which a bare `return` or `exit`
# would give the status from before the trap.
conclude() {
    local status=$1
    set +euo pipefail
    trap - EXIT
    follow_move
    release_space
    if [[ $rl_step ]] && ((status == 0)); then
        rl_cause=completed
        rm -f "$rl_run/disk-full"
        true >"$rl_run/completed"
    else
        [[ $rl_cause ]] || find_interruption
        [[ $rl_cause ]] || rl_cause=$(match_privacy && own_cause "$status")
        [[ $rl_cause != budget ]] || (match_privacy && note_budget)
    fi
    record_progress "$rl_attempt"
    record "$rl_attempt" "cause=$rl_cause" "end=$(now)"
    say "attempt $RL_ATTEMPT ended: $rl_cause"
    decide
}

# Run one attempt from start to end.
supervise() {
    export WORLD_SIZE=$((rl_nodes * rl_tasks_per_node)) LOCAL_WORLD_SIZE=$rl_tasks_per_node
    rl_step='' rl_cause='' rl_warned='' rl_end_time='' rl_grace='' rl_terminated='' rl_signalled=''
    trap 'rl_terminated=yes' TERM INT HUP
    trap 'rl_signalled=yes' USR2
    check_origin "$@"
    if [[ -e $rl_run/completed ]]; then
        say "the run is already complete"
        conclude_followers_late
        exit 0
    fi
    await_turn
    rl_previous=$(attempts | head -n 1)
    begin "$@"
    trap 'conclude $?' EXIT
    set -e
    prepare
    set +euo pipefail
    place_ranks
    apply_budget
    RL_CPUS=${rl_cpus_per_task:-$((rl_node_cpus > rl_tasks_per_node ? rl_node_cpus / rl_tasks_per_node : 1))}
    MASTER_PORT=$(free_port)
    export RL_CPUS MASTER_ADDR MASTER_PORT
    publish_limits
    [[ -z $rl_terminated ]] || exit 1
    local status asleep
    while true; do
        launch </dev/null &
        rl_step=$!
        while kill -0 "$rl_step" 2>/dev/null; do
            follow_move
            attend
            enforce_budget
            asleep=$SECONDS
            sleep 0.25
            # shellcheck disable=SC2034 # a batch job reads it
            ((SECONDS - asleep < 3)) || rl_next_look=0 # it may have been suspended, which moves its limits
        done
        wait "$rl_step"
        status=$?
        ((status != 0)) && await_another_start || exit "$status"
        say "starting the ranks again"
    done
}
