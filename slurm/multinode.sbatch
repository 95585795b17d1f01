#!/bin/bash
# Train on several nodes, with one process for each GPU. The program gets the variables that torchrun would give it.
#
# Usage: sbatch slurm/multinode.sbatch PROGRAM.py [ARGUMENT]...
#        sbatch slurm/multinode.sbatch -m course.workloads.pretrain --data texts.txt --out runs

#SBATCH --job-name=multinode
#SBATCH --output=%x-%j.out
#SBATCH --time=01:00:00
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1

# Your centre: who pays, the queue, and the share of a node.
#SBATCH --account=training
#SBATCH --partition=gpu
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G

# Warn the program before the time limit, and keep the log of every attempt.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -eo pipefail

# Your software: `module load` lines go here.
python=(python)

: "${1:?give the program after the name of this script}"
if [ -n "$COURSE_LIB" ]; then
    export PYTHONPATH="$COURSE_LIB${PYTHONPATH:+:$PYTHONPATH}"
fi
# Raise GPUs, tasks and memory together. Cores are for each task.
if [ "${SLURM_GPUS_ON_NODE:-0}" -gt 0 ] && [ "$SLURM_GPUS_ON_NODE" != "$SLURM_NTASKS_PER_NODE" ]; then
    echo "Each node has $SLURM_GPUS_ON_NODE GPU(s) and $SLURM_NTASKS_PER_NODE task(s). Make --ntasks-per-node match." >&2
    exit 2
fi

# A port that is free on this node.
MASTER_PORT=$("${python[@]}" -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])' | tail -n 1)
export OMP_NUM_THREADS=${SLURM_CPUS_PER_TASK:-1}

# Run a command, and pass Slurm's signals on to it. Slurm signals only the process that it started, and a shell
# script in between, such as some centres' `python`, would be killed by them. So this sends them past every shell.
# shellcheck disable=SC2016
with_signals='(trap "" USR1; exec "$@") <&0 &
program=$!
pass_on() {
    pid=$program
    while [[ $(readlink "/proc/$pid/exe") =~ /(ba|da|z)?sh$ ]] && child=$(pgrep -nP "$pid"); do pid=$child; done
    kill -"$1" "$pid"
}
trap "pass_on USR1" USR1
trap "pass_on TERM" TERM
while kill -0 "$program" 2>/dev/null; do wait "$program"; done # a signal ends a wait early
wait "$program"'

# The ranks meet on the first node, where this script runs.
if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then # they need no network
    export MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
else
    MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi
export MASTER_ADDR MASTER_PORT

# Status 75 means "saved, and wants to go on". srun reports only the worst status, so rank 0 leaves a note on this node.
# Another rank's 75 must not end the job while rank 0 is still saving.
SAVED=$(mktemp)
export SAVED WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE
trap 'rm -f "$SAVED"' EXIT
# shellcheck disable=SC2016
as_rank='export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID
'$with_signals'
status=$?
case $status:$RANK in 75:0) echo yes >"$SAVED" ;; 75:*) status=0 ;; esac
exit $status'

unset SLURM_EXPORT_ENV # or, at some centres, srun would not pass on the variables above
trap exit TERM # at a pre-emption or a scancel, wait for the program to end, and then stop
status=0
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c "$as_rank" task "${python[@]}" -u "$@" || status=$?
if [ -s "$SAVED" ] && [ "${SLURM_RESTART_COUNT:-0}" -lt 10 ]; then # it has saved its work
    # In an array, the job's id alone may mean all its tasks.
    scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
