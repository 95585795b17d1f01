# Run one notebook's cells in a container, on one GPU. The image needs Python and ipykernel, and not the course.
#
# Usage: sbatch slurm/container.sbatch [IMAGE] NOTEBOOK.ipynb [-p NAME VALUE]...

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
{container}

# Fail here, with the container's own error message, if the image is missing or cannot run a kernel.
"${container[@]}" "$python" -c 'import importlib.util, sys
importlib.util.find_spec("ipykernel") or sys.exit(sys.executable + " in the container has no ipykernel.")'
