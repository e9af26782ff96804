# ---- Calls to Slurm's controller, which may be away for any length of time. ----

rl_answer='' rl_pauses=0 rl_batch=''

# Run a Slurm command once. The status is 0 if it succeeds, 1 if Slurm refuses it, and higher if no answer came.
ask() {
    local said status
    { said=$(SLURM_TIME_FORMAT=%s timeout 120 "$@" 2>&1 >&3); } 3>&1
    status=$?
    ((status != 0)) || return 0
    [[ $status =~ ^(124|137|143)$ || $said =~ $rl_outage ]] && return 2
    [[ -z $said ]] || printf '%s\n' "$said" >&2
    return 1
}

# Wait before the next try. Fail if a run that is not a batch job has been cancelled meanwhile.
pause() {
    ((rl_pauses++)) || notice "Slurm's controller did not respond at $(printf '%(%m-%d %T)T' -1), so the job waits for it"
    # After TERM, only a few seconds are left.
    if [[ $rl_terminated ]]; then sleep 0.5; else sleep $((rl_pauses < 10 ? rl_pauses : 10)); fi
    follow_move
    [[ -z $rl_terminated || $rl_batch ]]
}

# Run a Slurm command until it gets an answer, and put its output into rl_answer. Fail if Slurm refuses it.
# The command must be safe to repeat, because the controller may still carry out a request that has timed out.
insist() {
    until rl_answer=$(ask "$@"); do
        (($? > 1)) && pause || return 1
    done
    ((rl_pauses == 0)) || say "Slurm's controller responds again"
    rl_pauses=0
}

# Succeed once the ranks can be started again, if the latest srun started none because the controller was away.
await_another_start() {
    missed_controller && pause && look_at_job && [[ -z $rl_terminated$rl_warned ]]
}
