#!/bin/bash
# Start JupyterLab on a compute node with one GPU. The log, jupyter-JOBID.out, says how to connect.
#
# Usage: sbatch slurm/jupyter.sbatch

#SBATCH --job-name=jupyter
#SBATCH --output=%x-%j.out
#SBATCH --time=02:00:00

# Your centre: who pays, the queue, and the share of a node.
#SBATCH --account=training
#SBATCH --partition=gpu
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G

#SBATCH --no-requeue

set -eo pipefail

# Your software: `module load` lines go here.
jupyter=(jupyter)
login=$SLURM_SUBMIT_HOST # the name that you give to ssh

node=$(hostname)
port=$((20000 + SLURM_JOB_ID % 10000)) # jobs that share a node need different ports

# Others can reach that port, and can read command lines and often logs. So the token is in a file of your own.
mkdir -p "$HOME/.jupyter"
JUPYTER_TOKEN_FILE=$(mktemp "$HOME/.jupyter/token-$SLURM_JOB_ID.XXXXXX")
JUPYTER_RUNTIME_DIR=$(mktemp -d /tmp/jupyter.XXXXXX) # private, for the kernels' Unix sockets and the key
certificate=$HOME/.jupyter/certificate-$SLURM_JOB_ID.pem
trap 'rm -rf "$JUPYTER_TOKEN_FILE" "$JUPYTER_RUNTIME_DIR" "$certificate"' EXIT
od -An -N24 -tx1 /dev/urandom | tr -d ' \n' >"$JUPYTER_TOKEN_FILE"
export JUPYTER_TOKEN_FILE JUPYTER_RUNTIME_DIR
unset JUPYTER_TOKEN XDG_RUNTIME_DIR # the first would override the file; the second exists only on the login node

# The tunnel ends at the login node. HTTPS encrypts the rest of the way, and needs no ssh to this node.
key=$JUPYTER_RUNTIME_DIR/key.pem
openssl ecparam -genkey -name prime256v1 -out "$key"
openssl req -x509 -key "$key" -out "$certificate" -subj "/CN=job $SLURM_JOB_ID" \
    -addext "subjectAltName=DNS:localhost,DNS:$node,DNS:$SLURMD_NODENAME"

cat <<END
1. On your own computer, open a tunnel and leave it open:  ssh -N -L 8890:$node:$port $(id -un)@$login
2. In your browser, open                                   https://localhost:8890
3. It will not know this job's certificate. Accept it if its SHA-256 fingerprint is
   $(openssl x509 -in "$certificate" -noout -fingerprint -sha256 | cut -d= -f2)
4. On the login node, show the token, and paste it in:     cat ${JUPYTER_TOKEN_FILE@Q}; echo
5. When you have finished, give the GPU back:              scancel $SLURM_JOB_ID
END

# Its warnings quote addresses, which may contain the token.
"${jupyter[@]}" lab --no-browser --ip="$node" --port="$port" --port-retries=0 --log-level=ERROR \
    --certfile="$certificate" --keyfile="$key" --KernelManager.transport=ipc --ServerApp.allow_remote_access=True "$@"
