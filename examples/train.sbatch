#!/bin/bash
#SBATCH --job-name=example
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --time=10
#SBATCH --requeue
#SBATCH --open-mode=append

# Submit it from this folder, with PyTorch and slurm-power installed: sbatch train.sbatch [--steps N]
# The two periods are short so that there is something to watch. A real job has --hang-after 5m alone.
slurm-power run --checkpoint-every 5s --hang-after 20s -- \
    srun python train.py "checkpoints-$SLURM_JOB_ID" "$@"
