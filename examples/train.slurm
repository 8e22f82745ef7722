#!/bin/bash
# sbatch examples/train.slurm recipe.toml [flags]
# The recipe's out, data and data.cache, and HF_HOME, must be on a file system that all nodes share.
#SBATCH --job-name=truemesh
#SBATCH --nodes=4
# A task is a rank, so keep these two equal.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
# All of a node's cores, and all of its memory.
#SBATCH --exclusive
#SBATCH --mem=0
# Each new start of the job resumes from the last checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append
# Time to save before the job's limit. The ranks get this signal, and this script does not.
#SBATCH --signal=TERM@600
set -uo pipefail
most_failures=${MOST_FAILURES:-5}
failures=slurm-$SLURM_JOB_ID.failures

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# Without torchrun, which hides the ranks' status, and before torch 2.12 kills them 30 s into their last save.
# A rank ends by itself when another is lost. --wait is for one that cannot.
srun --kill-on-bad-exit=0 --wait="${EXIT_WAIT:-60}" --cpu-bind=none \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python -m truemesh train "$@"' rank "$@"
status=$?

if ((status == 0 || status == 2)); then # done, or bad input, which would be as bad the next time
    rm -f "$failures"
    exit $status
elif ((status == 143 && SECONDS > 300)); then # stopped by SIGTERM, and not so soon that it would never get on
    rm -f "$failures"
else
    echo "$(date): status $status" >>"$failures"
    if (($(wc -l <"$failures") > most_failures)); then
        echo "Giving up: the job has been requeued after $most_failures failures in a row." >&2
        exit $status
    fi
fi
echo "Requeueing the job, after status $status." >&2
scontrol requeue "$SLURM_JOB_ID"
