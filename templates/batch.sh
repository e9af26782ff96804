# ---- A batch job: find out what interrupted an attempt, and arrange the next one. ----

rl_restart=${SLURM_RESTART_COUNT:-0} rl_successor='' rl_continued='' rl_next_look=0

on_first_node() { "$@"; }

fit_step() {
    local partition
    partition=$(show partition "$SLURM_JOB_PARTITION")
    if [[ $(value PreemptMode "$partition") != OFF ]]; then
        rl_grace=$(($(value GraceTime "$partition") + $(value KillWait "$(show config)") + 0))
    fi
    # Without requeue, a run survives a failed node only if its successor job is already in the queue.
    [[ $(value Requeue "$rl_info") != 0 ]] || queue_successor "$(excluded)"
}

accounted_state() { timeout 3 sacct -nPDX -j "$1" -o State 2>/dev/null | sed -n "$(($2 + 1))p"; }
told_to_cancel() { grep -qsxF "$1" "$rl_run/cancelled"; }
excluded() { value ExcNodeList "$rl_info" | grep -vxF '(null)'; }

is_preempted() {
    local when
    when=$(value PreemptTime "$rl_info")
    [[ $when =~ ^[0-9]+$ ]] && ((when >= $(value StartTime "$rl_info")))
}

# Check that this job may continue the run, and open its attempt.
begin() {
    local after=$2 before verdict
    [[ $rl_previous ]] && before=$(field "$rl_previous/attempt" job)
    if [[ $rl_previous && $before != "$rl_job" && $before != "$after" && -z $(field "$rl_previous/attempt" end) ]] &&
        [[ -z $(field "$rl_previous/attempt" pid) && $(squeue -h -j "$before" -o %T 2>/dev/null) == RUNNING ]]; then
        say "job $before is still writing this run"
        exit 1
    fi
    if [[ $rl_previous && -z $(field "$rl_previous/attempt" end) ]]; then
        record_progress "$rl_previous"
        [[ $(field "$rl_previous/attempt" cause) ]] || record "$rl_previous" cause=lost
    fi
    if [[ $before && ($before == "$after" || $before == "$rl_job") ]]; then
        if [[ $(field "$rl_previous/attempt" next) == none ]]; then
            [[ -z $after ]] || withdraw
        elif told_to_cancel "$before" ||
            [[ $(accounted_state "$before" "$(field "$rl_previous/attempt" restart)") == CANCELLED\ by* ]]; then
            record "$rl_previous" cause=cancelled next=none
            withdraw
        elif verdict=$(over_budget); then
            give_up "$rl_previous" "$verdict"
        fi
    fi
    mkdir -p "$rl_run"
    grep -qs "^$rl_job " "$rl_run/jobs" || echo "$rl_job submitted" >>"$rl_run/jobs"
    open_attempt "restart=$rl_restart" "nodes=$SLURM_JOB_NODELIST"
}

withdraw() {
    say "the run has been stopped"
    scancel "$rl_job"
    exit 1
}

# React to signals, preemption and the time limit. This is called repeatedly while the ranks run.
attend() {
    if [[ $rl_terminated && -z $rl_cause || $rl_terminated && $rl_state == RUNNING ]]; then
        rl_terminated=''
        find_interruption
        if [[ $rl_state == RUNNING ]]; then
            warn "${rl_cause:-requeued}"
            rl_cause=''
        elif [[ $rl_cause ]]; then
            # The kill comes within seconds, perhaps before the ranks have ended. The next attempt checks the budget.
            record "$rl_attempt" "cause=$rl_cause"
            if [[ $rl_cause == cancelled ]]; then drop_successor; else queue_next_attempt; fi
        fi
    elif [[ -z $rl_cause$rl_warned ]] && { [[ $rl_signalled ]] || time_is_short || ((SECONDS > rl_next_look)); }; then
        rl_next_look=$((SECONDS + 300)) # the limit may have been changed
        read_end_time
        rl_state=$(value JobState "$rl_info")
        [[ $rl_state != RUNNING ]] || publish_limits
        if is_preempted; then
            warn preempted
            # If Slurm is already ending the job, the next attempt must be arranged now, before the kill.
            [[ $rl_state == RUNNING ]] || rl_terminated=yes
        elif [[ $rl_state != RUNNING && $rl_state ]]; then
            rl_terminated=yes
        elif time_is_short; then
            warn time_limit
        elif [[ $rl_signalled ]] && (($(now) + rl_warning_seconds + 90 < rl_end_time)); then
            warn requeued # a user sent this signal, since Slurm's own warning comes at most a minute early
        fi
        rl_signalled=''
    fi
}

# Set the cause if Slurm or the user has ended this attempt, or is about to.
find_interruption() {
    local accounted
    look_at_job
    rl_state=$(value JobState "$rl_info")
    if told_to_cancel "$rl_job"; then
        rl_cause=cancelled
    elif (($(value Restarts "$rl_info") + 0 > rl_restart)); then
        rl_cause=requeued rl_continued=requeue
    elif [[ $rl_state == RUNNING || -z $rl_state$rl_terminated ]]; then
        ! is_preempted || rl_cause=preempted
    else
        accounted=$(accounted_state "$rl_job" "$rl_restart")
        [[ $accounted != RUNNING ]] || { sleep 1 && accounted=$(accounted_state "$rl_job" "$rl_restart"); }
        case "$accounted $(value Reason "$rl_info")" in
        CANCELLED*) rl_cause=cancelled ;;
        TIMEOUT* | *TimeLimit) rl_cause=time_limit ;;
        NODE_FAIL* | *NodeDown) rl_cause=node_failure ;;
        PREEMPTED*) rl_cause=preempted ;;
        *) if is_preempted; then rl_cause=preempted; else rl_cause=cancelled; fi ;;
        esac
    fi
}

# Print the attempts since the run was last submitted or resumed, newest first.
recent_attempts() {
    local all=("$rl_run"/attempts/[0-9]*) index
    for ((index = ${#all[@]} - 1; index >= 0; index--)); do
        [[ $(field "${all[index]}/attempt" next) != none ]] || break
        echo "${all[index]}"
    done
}

# Succeed, and print the reason, if the run must not be retried. A new checkpoint resets every retry count.
over_budget() {
    local folder kind progress
    local -A used
    while read -r folder; do
        progress=$(field "$folder/attempt" progress)
        case $(field "$folder/attempt" cause) in
        crash | hang) kind=crashes ;;
        time_limit) kind=time_limits ;;
        preempted | requeued | node_failure | lost) kind=preemptions ;;
        cancelled) return 1 ;;
        *) echo "another attempt would fail too, until the cause ($(field "$folder/attempt" cause)) is fixed" && return 0 ;;
        esac
        if [[ -z $progress || $kind == crashes ]] && ((++used[$kind] > rl_budget[$kind])); then
            echo "retry.$kind=${rl_budget[$kind]} is used up, with no new checkpoint in between" && return 0
        fi
        [[ -z $progress ]] || break
    done < <(recent_attempts)
    return 1
}

# Print the node to which this failure was traced, if an earlier failure was traced to it too.
failing_node() {
    local node folder count=0
    node=$(field "$rl_attempt/failure" node)
    [[ $node && $rl_cause =~ ^(crash|hang)$ ]] || return 1
    while read -r folder; do
        [[ $(field "$folder/attempt" cause) =~ ^(crash|hang)$ && $(field "$folder/failure" node) == "$node" ]] && ((++count))
    done < <(recent_attempts)
    ((count > 1)) && echo "$node"
}

# Submit this script again, without the variables through which the new job would inherit this one's shape.
resubmit() (
    for name in "${!SLURM_@}" "${!SRUN_@}"; do
        [[ $name =~ ^SLURM_(CONF|CONF_SERVER|JWT)$ ]] || options+=(-u "$name")
    done
    env "${options[@]}" sbatch --parsable ${SLURM_ARRAY_TASK_ID:+"--array=$SLURM_ARRAY_TASK_ID"} "$@" \
        "$0" --after "$rl_job" ${RL_FIRST_JOB:+"$RL_FIRST_JOB"}
)

queue_successor() {
    rl_successor=$(resubmit "--dependency=afternotok:$rl_job" --kill-on-invalid-dep=yes ${1:+"--exclude=$1"}) || return 1
    rl_successor=${rl_successor%%;*}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    scontrol release "$rl_successor" # a hold in the script was meant for the first job
    echo "$rl_successor successor" >>"$rl_run/jobs"
    say "job $rl_successor will continue the run if this one does not finish"
}

drop_successor() {
    [[ -z $rl_successor ]] || scancel "$rl_successor"
    rl_successor=''
}

# Requeue the job, or queue a successor. A running job's excluded nodes cannot change, so excluding one takes a new job.
queue_next_attempt() {
    local node avoid
    [[ -z $rl_continued ]] || return 0
    avoid=$(excluded)
    if node=$(failing_node) && resubmit --test-only "--exclude=${avoid:+$avoid,}$node" &>/dev/null; then
        drop_successor
        queue_successor "${avoid:+$avoid,}$node" && record "$rl_attempt" "excluded=$node" && say "excluding node $node"
    fi
    if [[ $rl_successor && $(squeue -h -j "$rl_successor" -o %T) == PENDING ]]; then
        rl_continued=successor
    elif scontrol requeue "$rl_job"; then
        rl_continued=requeue
    else
        queue_successor "$avoid" && rl_continued=successor
    fi
}

give_up() {
    say "not trying again: $2"
    record "$1" "verdict=$2" next=none
    drop_successor
    exit 1
}

decide() {
    local verdict
    if [[ $rl_cause =~ ^(completed|cancelled)$ ]]; then
        record "$rl_attempt" next=none
        drop_successor
        [[ $rl_cause == cancelled ]] || exit 0
        exit 1
    fi
    if [[ -z $rl_continued ]] && verdict=$(over_budget); then give_up "$rl_attempt" "$verdict"; fi
    queue_next_attempt || give_up "$rl_attempt" "Slurm refused both to requeue the job and to accept a new one"
    record "$rl_attempt" "next=$rl_continued"
    exit 75
}
