"""Doing work in other processes: workers on this machine, and Slurm jobs."""
