# ---- The budget of GPU-hours. What is left of it is one more time limit of the attempt, after which none follows. ----

rl_budget_end='' rl_suspended=0
rl_exit_seconds=5 # kept back for the ranks and this script to end. launcher/checks/budget.py has the same number

# Print the seconds for which the attempt in the folder $1 held its GPUs.
held_seconds() {
    local start end job restart seconds suspended
    start=$(field "$1/attempt" allocated) end=$(field "$1/attempt" end)
    [[ $start ]] || start=$(field "$1/attempt" start)
    if [[ -z $end ]]; then # its script was killed, so Slurm knows best, and then the last file that was written
        job=$(field "$1/attempt" job) restart=$(field "$1/attempt" restart)
        [[ ! $restart =~ ^[0-9]+$ ]] || grep -qsxF "$job" "$rl_run/resized" ||
            seconds=$(timeout 3 sacct -nPDX -j "$job" -o ElapsedRaw 2>/dev/null | sed -n "$((10#$restart + 1))p")
        end=$(stat -c %Y "$1"/phases*.jsonl "$rl_run/logs/attempt-${1##*/}.log" 2>/dev/null | sort -n | tail -n 1)
    fi
    suspended=$(field "$1/attempt" suspended)
    [[ $seconds =~ ^[0-9]+$ || ! "$start $end 0$suspended" =~ ^[0-9]+\ [0-9]+\ [0-9]+$ ]] ||
        seconds=$((10#$end - 10#$start - 10#0$suspended))
    [[ $seconds =~ ^[0-9]+$ ]] && echo "$seconds" || echo 0
}

# Record that this attempt has been suspended for $1 seconds in all. Slurm does not charge for them.
note_suspension() {
    [[ $rl_attempt ]] && (($1 > rl_suspended)) || return 0
    [[ -z $rl_budget_end ]] || rl_budget_end=$((rl_budget_end + $1 - rl_suspended))
    rl_suspended=$1
    record "$rl_attempt" "suspended=$1"
}

# Work out when this attempt will have used up the budget. If that time has come, it ends without starting its ranks.
apply_budget() {
    local folder ranks more start left=$rl_max_gpu_seconds
    # Slurm counts from before this script starts, which a node's prolog can delay.
    [[ ${rl_batch-} ]] && start=$(value StartTime "${rl_info-}")
    if [[ $start =~ ^[0-9]+$ ]] && ((start < rl_started)); then record "$rl_attempt" "allocated=$start"; else start=$rl_started; fi
    [[ $left ]] || return 0
    while IFS= read -r folder; do
        ranks=$(field "$folder/attempt" ranks) more=$(field "$folder/attempt" service_gpus)
        [[ ! "$ranks $more" =~ ^[0-9]+\ [0-9]+$ ]] || ranks=$((10#$ranks + 10#$more))
        [[ $folder == "$rl_attempt" || ! $ranks =~ ^[0-9]+$ ]] || left=$((left - 10#$ranks * $(held_seconds "$folder")))
    done < <(attempts)
    rl_budget_end=$((start + rl_suspended + left / (WORLD_SIZE + rl_nodes * ${rl_service_gpus:-0}) - rl_exit_seconds))
    (($(now) < rl_budget_end)) || { rl_cause=budget && exit 1; }
    say "max_gpu_hours lets this attempt run until $(printf '%(%m-%d %T)T' "$rl_budget_end")"
}

budget_ends_first() { [[ $rl_budget_end ]] && ((rl_budget_end <= ${rl_end_time:-$rl_budget_end})); }

# Print the time by which the ranks must have saved, if there is one.
deadline() { if budget_ends_first; then echo "$rl_budget_end"; else echo "$rl_end_time"; fi; }

# Print the cause $1, or `budget` if it is a time limit that the budget has set.
which_limit() { if [[ $1 == time_limit ]] && budget_ends_first; then echo budget; else echo "$1"; fi; }

# Kill ranks that have not stopped in time, because Slurm knows nothing of this limit. This is called repeatedly.
enforce_budget() {
    [[ $rl_budget_end && -z $rl_cause ]] && (($(now) >= rl_budget_end)) || return 0
    rl_cause=budget
    notice "the ranks were ended at the limit of max_gpu_hours, because they had not stopped by themselves"
    kill -TERM "$rl_step"
}

note_budget() { write_failure budget "max_gpu_hours is used up; to continue, give \`resume\` a higher max_gpu_hours"; }
