# ---- One attempt: start the ranks, warn them of the time limit, and record how they ended. ----

say() { printf 'slurm-rl: %s\n' "$*"; }
# field FILE KEY prints a value from a file of `key=value` lines. If the key is repeated, the last value is used.
field() { sed -n "s/^$2=//p" "$1" 2>/dev/null | tail -n 1; }
record() { printf '%s\n' "${@:2}" >>"$1/attempt"; }
now() { printf '%(%s)T' -1; }

newest_attempt() {
    local all=("$rl_run"/attempts/[0-9]*)
    [[ ! -d ${all[-1]} ]] || printf '%s' "${all[-1]}"
}

# Record whether the attempt made progress, which means that it wrote a checkpoint. After a crash the checkpoint must
# also have a new name: otherwise a program that saves as it crashes would be retried for ever.
record_progress() {
    local new
    new=$(find "$rl_run/checkpoints/" -mindepth 1 -maxdepth 1 -newer "$1/began" ! -name '.*' ! -name 'damaged-*' \
        -printf '%f\n' 2>/dev/null)
    [[ ! $rl_cause =~ ^(crash|hang)$ ]] || new=$(grep -vxFf "$1/began" <<<"$new")
    [[ -z $new ]] || record "$1" progress=yes
}

# Create the attempt's folder and log. If two jobs begin at once, only one can move its folder into place.
open_attempt() {
    local number draft=$rl_run/attempts/.$rl_job
    printf -v number %04d $((10#0${rl_previous##*/} + 1))
    rl_attempt=$rl_run/attempts/$number rl_log=$rl_run/logs/attempt-$number.log rl_started=$(now)
    rm -rf "$draft"
    mkdir -p "$draft" "$rl_run/logs" "$rl_run/checkpoints" &&
        find "$rl_run/checkpoints/" -mindepth 1 -maxdepth 1 -printf '%f\n' >"$draft/began" &&
        record "$draft" "job=$rl_job" "start=$rl_started" "ranks=$WORLD_SIZE" "$@" && mv -T "$draft" "$rl_attempt" || exit 1
    exec >>"$rl_log" 2>&1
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
    printf '%s\n' "end_time=$rl_end_time" "grace=$rl_grace" >"$rl_attempt/.limits" && mv "$rl_attempt/.limits" "$rl_attempt/limits"
}

time_is_short() {
    [[ $rl_end_time ]] || return 1
    local lead=$(((rl_end_time - rl_started) / 5))
    ((lead < rl_warning_seconds)) || lead=$rl_warning_seconds
    (($(now) + lead >= rl_end_time))
}

# Ask the ranks to save and exit. A signal reaches every process of the step, and ends those that do not expect it,
# so it is sent only if the program has not said that it watches for the file.
warn() {
    [[ -z $rl_warned ]] || return 0
    rl_warned=$1
    say "asking the ranks to stop ($1)"
    : >"$rl_attempt/stop" && [[ -e $rl_attempt/watches-stop ]] || kill -USR2 "$rl_step"
}

# srun exits with the highest status of all ranks, including those that it ended itself. Its first error line names the
# rank that failed first.
rl_complaint='^(srun|ranks): error: ([^ ]+): tasks? ([0-9]+)[-,0-9]*: (.*)'
first_complaint() { grep -a -m 1 -E "$rl_complaint" "$rl_log"; }

# Succeed if the container or wrapper starts on none of the nodes. The first rank to fail has ended the others, perhaps
# before they could start, so all are tried once more, without their program and without ending each other.
starts_nowhere() {
    [[ $rl_check_start && ! -e $rl_attempt/started ]] || return 1
    # If one node's slurmd cannot launch its tasks, srun aborts the step on the healthy nodes too.
    ! grep -a -q -E '^srun: error: Task launch for .* failed on node' "$rl_log" || return 1
    say "no rank reached its program; checking whether one can start on any node"
    ! (rl_step_options+=(--kill-on-bad-exit=0 --wait=600) && RL_START_ONLY=yes launch) </dev/null &&
        [[ ! -e $rl_attempt/started ]]
} >&2

# Succeed if ranks have started in an earlier attempt with the same settings.
has_started_before() {
    local all=("$rl_run"/attempts/[0-9]*) index
    for ((index = ${#all[@]} - 2; index >= 0; index--)); do
        [[ $(field "${all[index]}/attempt" next) != none ]] || return 1
        [[ ! -e ${all[index]}/started ]] || return 0
    done
    return 1
}

# Write the `failure` file from the log, for ranks that did not write it themselves.
note_failure() {
    local cause=crash rank node error last
    error="the ranks ended with status $1: $(tail -n 1 "$rl_log")"
    if [[ $(first_complaint) =~ $rl_complaint ]]; then
        node=${BASH_REMATCH[2]} rank=${BASH_REMATCH[3]} error=${BASH_REMATCH[4]}
        last=$(grep -a -E "^ *$rank: +[^ ]" "$rl_log" | grep -a -v slurmstepd | tail -n 1)
        [[ $error == Exited* && $last ]] && error+=": ${last#*: }"
        if last=$(grep -a -m 1 -o -E 'error: execve\(\): .*' "$rl_log"); then
            cause=user_error error="cannot start ${last#*(): }; check cluster.wrapper, cluster.container and cluster.modules"
        fi
    elif last=$(grep -a -m 1 -E '^srun: (unrecognized option|option .*(ambiguous|argument)|(error: Invalid|fatal: .*) --)' "$rl_log"); then
        cause=user_error error="$last; check cluster.srun, and that the site has pyxis if cluster.container uses it"
    fi
    if [[ $cause == crash ]] && starts_nowhere; then
        last=$(grep -a -m 1 -o -E '(FATAL|\[ERROR\]).*|\w+: is not set in the job.*' "$rl_log") ||
            last=$(grep -a -m 1 -o -E 'error: pyxis: .*|srun: error: Unable .*' "$rl_log")
        rank='' node='' error="the ranks cannot start on any of the job's nodes (${last:-$error}); check cluster.container, cluster.wrapper and cluster.srun"
        # What has worked before may work again, as when a registry is down for a while.
        has_started_before || cause=user_error
    fi
    [[ $error =~ ^Exited\ with\ exit\ code\ 12[67] ]] && cause=user_error
    if tail -n 200 "$rl_log" | grep -a -q -E 'oom[-_]kill event|: Out Of Memory|OutOfMemoryError|: MemoryError'; then
        cause=out_of_memory error="out of memory; use smaller batches, more nodes, or cluster.sbatch.mem ($error)"
    fi
    printf '%s\n' "cause=$cause" "error=${error:0:2000}" "rank=$rank" "node=$node" >"$rl_attempt/failure"
}

# Print the cause for which the ranks ended with this status, if nothing outside interrupted them.
own_cause() {
    if [[ -e $rl_attempt/failure ]]; then
        :
    elif [[ -z $rl_step ]]; then
        printf '%s\n' cause=user_error "error=cluster.modules or cluster.setup failed: $(tail -n 1 "$rl_log")" >"$rl_attempt/failure"
    elif [[ $rl_warned ]]; then
        echo "$rl_warned"
    elif [[ $(field "$rl_attempt/stopped" cause) == time_limit ]]; then
        echo time_limit
    elif [[ $(first_complaint) == *"exit code 75" ]]; then
        echo requeued
    else
        note_failure "$1"
    fi
    field "$rl_attempt/failure" cause
}

# Record how the attempt ended, and decide what comes next. This runs as a trap, in which a bare `return` or `exit`
# would give the status from before the trap.
conclude() {
    local status=$1
    set +euo pipefail
    trap - EXIT
    if [[ $rl_step ]] && ((status == 0)); then
        rl_cause=completed
        : >"$rl_run/completed"
    else
        [[ $rl_cause ]] || find_interruption
        [[ $rl_cause ]] || rl_cause=$(own_cause "$status")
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
    if [[ -e $rl_run/completed ]]; then
        say "the run is already complete"
        exit 0
    fi
    rl_previous=$(newest_attempt)
    begin "$@"
    trap 'conclude $?' EXIT
    set -e
    prepare
    set +euo pipefail
    place_ranks
    RL_CPUS=${rl_cpus_per_task:-$((rl_node_cpus > rl_tasks_per_node ? rl_node_cpus / rl_tasks_per_node : 1))}
    MASTER_PORT=$(free_port)
    export RL_CPUS MASTER_ADDR MASTER_PORT
    publish_limits
    [[ -z $rl_terminated ]] || exit 1
    launch </dev/null &
    rl_step=$!
    while kill -0 "$rl_step" 2>/dev/null; do
        attend
        sleep 0.25
    done
    wait "$rl_step"
    exit $?
}
