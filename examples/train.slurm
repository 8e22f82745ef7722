#!/bin/bash
# sbatch examples/train.slurm recipe.toml [flags]
# The recipe's out, data and data.cache, and HF_HOME, must be on a file system that all nodes share.
#SBATCH --job-name=truemesh
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# After a node fails, Slurm starts the job again, and the run resumes from its last checkpoint.
#SBATCH --requeue
#SBATCH --open-mode=append
# Time to save before the job's limit.
#SBATCH --signal=TERM@600
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit=1 torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m truemesh train "$@"
