"""The shell code that a dry run has in place of the programs that would reach a cluster or a network."""

import shlex
import sys

JOB_ID = "4815162"
NODE = "node042"
FIRST_SUBMITTED = 701  # the id that sbatch gives its first job

REAL_PYTHON = f'exec {shlex.quote(sys.executable)} "$@"'

# Every fake begins with this. Each process has a file of its own, so that the programs of a pipeline do not mix.
RECORD = """echo $$ >>{calls}/order
{{ printf '%s\\0' "$0" "$PWD" $# "$@"; /usr/bin/env -0; printf '\\1\\0'; }} >>{calls}/$$"""

# Both `python` and `python3`. No workload really starts.
PYTHON = """case " $* " in
    " -m torch.distributed.run "*) shift 2; exec torchrun "$@" ;;
    *" course.workloads."*) exec {workload} "$@" ;;
esac
{otherwise}"""

# A site's container command. Everything before the program is taken for its own options.
LAUNCHER = """export LAUNCHED=1
while [ $# -gt 0 ]; do
    case "$1" in
        python*|torchrun|accelerate|deepspeed|jupyter|bash|sh|nvcc) exec "$@" ;;
        ./*) [ -f "$1" ] && [ -x "$1" ] && exec "$@" ;;
    esac
    shift
done"""

# One task on each of the job's nodes.
_SRUN = f"""export SLURM_STEP_ID=0 SRUN_OPTIONS=
while [ $# -gt 0 ]; do
    case "$1" in
        -[AcGJNnopqtw]|--cpus-per-task|--ntasks|--ntasks-per-node|--nodes|--gpus|--gres) shift; [ $# = 0 ] || shift ;;
        -*) SRUN_OPTIONS="$SRUN_OPTIONS $1"; shift ;;
        *) break ;;
    esac
done
[ "${{DRY_RUN_NODES:-{NODE}}}" = {NODE} ] && SLURM_TASK_PID=$$ exec "$@"
task=0
for node in $DRY_RUN_NODES; do
    SLURMD_NODENAME=$node HOSTNAME=$node SLURM_NODEID=$task SLURM_PROCID=$task "$@" || exit
    task=$((task + 1))
done"""

_SBATCH = f"""echo >>"$HOME/.submitted"
id=$(({FIRST_SUBMITTED - 1} + $(wc -l <"$HOME/.submitted")))
case " ${{*%%.sh*}} " in *" --parsable "*) echo $id ;; *) echo "Submitted batch job $id" ;; esac"""

_HOSTNAME = f'echo "${{SLURMD_NODENAME:-{NODE}}}"'
_UNAME = f"""case "$1" in
    -n|--nodename) {_HOSTNAME} ;;
    -a|--all) echo "Linux $({_HOSTNAME}) $(PATH=/usr/bin:/bin uname -rm)" ;;
    *) PATH=/usr/bin:/bin exec uname "$@" ;;
esac"""
_ONLY_RECORDED = "module ml salloc scancel squeue sinfo sleep nvidia-smi rocm-smi ssh scp rsync torchrun course"

PROGRAMS = {
    **dict.fromkeys(_ONLY_RECORDED.split(), ":"),
    "srun": _SRUN,
    "sbatch": _SBATCH,
    "scontrol": 'case "$1 $2" in "show hostname"*) printf "%s\\n" $DRY_RUN_NODES ;; esac',
    "hostname": _HOSTNAME,
    "uname": _UNAME,
}
