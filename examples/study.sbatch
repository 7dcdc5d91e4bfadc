#!/bin/bash
# From the clone, after `make setup CUDA=13` on the login node:
#
#   sbatch --partition=gpu --account=YOURS examples/study.sbatch examples/two_nodes.yaml runs/two-nodes
#
# The clone and the run folder must be on a disk that the nodes share. Near its time limit the job puts itself back
# into the queue, and after that or a pre-emption it resumes. The limit must hold at least one block.
#SBATCH --job-name=factorbench
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

set -eu
design=$1 out=$2
shift 2
# No srun here: factorbench starts its own step on the nodes.
exec "${FACTORBENCH:-.venv/bin/factorbench}" run "$design" --launcher slurm --out "$out" "$@"
