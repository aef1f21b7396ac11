#!/bin/bash
# Trains on 4 nodes with 8 ranks each. The nodes need NumPy and mpi4py, but no JAX.
#
#   jaxtrans examples/data_parallel.py:step --devices 32 --target numpy --mpi -o step.py
#   sbatch examples/data_parallel.slurm
#
#SBATCH --job-name=data-parallel
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=1
#SBATCH --time=00:10:00

set -euo pipefail

# Load the cluster's MPI here, and the Python environment whose mpi4py uses it.

export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
srun --kill-on-bad-exit=1 python examples/train_on_ranks.py
