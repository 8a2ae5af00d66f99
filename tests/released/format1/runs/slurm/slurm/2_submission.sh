#!/bin/bash

# Parameters
#SBATCH --cpus-per-task=1
#SBATCH --job-name=icot-perf
#SBATCH --nodes=1
#SBATCH --open-mode=append
#SBATCH --output=/srv/study/runs/slurm/slurm/%j_0_log.out
#SBATCH --signal=USR2@90
#SBATCH --time=30

# command
export SUBMITIT_EXECUTOR=slurm
/srv/venv/bin/python -u -m submitit.core._submit /srv/study/runs/slurm/slurm
