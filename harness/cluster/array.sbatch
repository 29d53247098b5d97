#!/usr/bin/env bash
# A job array whose tasks divide one sweep among them (docs/slurm.md). With the project's environment active:
#   sbatch harness/cluster/array.sbatch lr_ablation --datasets eurosat
# Every task runs the same command with the same --out directory, and executes the runs that no other task has leased.
#SBATCH --job-name=commem --array=1-4 --gpus-per-node=1 --cpus-per-task=4 --mem=32G --time=4:00:00
#SBATCH --nodes=1 --ntasks=1 --requeue --signal=B:USR1@120 --open-mode=append
if [ "$1" = evaluate ]; then command=$1; shift; else command=sweep; fi
trap 'scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"' USR1  # the time limit is near
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES-}  # a task with no allocated GPU uses none

python -m "harness.$command" "$@" &
trap 'kill $!' TERM
while kill -0 $! 2> /dev/null; do wait $!; done  # a trapped signal interrupts `wait`
wait $!
