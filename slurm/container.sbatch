#!/bin/bash
# Run one notebook's cells in a container, on one GPU. The image needs Python and ipykernel, and not the course.
#
# Usage: sbatch slurm/container.sbatch [IMAGE] NOTEBOOK.ipynb [-p NAME VALUE]...

#SBATCH --job-name=container
#SBATCH --output=%x-%j.out
#SBATCH --time=01:00:00

# Your centre: who pays, the queue, and the share of a node.
#SBATCH --account=training
#SBATCH --partition=gpu
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G

# Warn the program before the time limit, and keep the log of every attempt.
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -eo pipefail

trap '' USR1 # a warning that comes this early would end the job

# Your software: `module load` lines go here.
module load apptainer
image= # the one to use when none is named

python=python # in the container. For an environment on top of the image, the path of its bin/python

if (($#)) && [[ ${1,,} != *.ipynb ]]; then
    image=$1
    shift
fi
: "${image:?give an image, and then the notebook, after the name of this script}"
notebook=${1:?give the notebook, whose name ends in .ipynb, after the image}
shift
executed="executed/$(basename -- "$notebook" .ipynb)-$SLURM_JOB_ID.ipynb"

# Your container: the command that starts it. Add a bind for each other folder that the notebook uses.
container=(
    apptainer exec
    --nv
    --bind "$PWD":"$PWD"
    "$image"
)

# Fail here, with the container's own error message, if the image is missing or cannot run a kernel.
"${container[@]}" "$python" -c 'import importlib.util, sys
importlib.util.find_spec("ipykernel") or sys.exit(sys.executable + " in the container has no ipykernel.")'

# With exec, Slurm's signals reach the program and not only this shell.
exec course run --as-submitted --log-output --requeue 10 --kernel "${container[*]@Q} ${python@Q}" \
    "$@" -- "$notebook" "$executed"
