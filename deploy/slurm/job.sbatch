#!/bin/bash
# Usage: sbatch [OPTION...] job.sbatch [PROGRAM [ARG...]]
# Each task is a replica. The first on a node starts that node's daemon, which
# ends with the job, so musterd must be installed on every node.
#SBATCH --job-name=muster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
set -euo pipefail

# It travels in the environment, which only this user can read.
MUSTER_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export MUSTER_TOKEN

# muster numbers its ranks node by node, and then they equal SLURM_PROCID.
srun --distribution=block --export=ALL "${@:-muster-demo}"
