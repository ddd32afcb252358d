#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch examples/slurm.sbatch CONFIG [key=value ...]
#
# Five minutes before the time is up, the ranks get SIGUSR1 and pause, and the job goes back into the queue.
# A run that has finished or failed does not.

srun samerun train "$@"
status=$?

if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
