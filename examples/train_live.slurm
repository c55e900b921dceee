#!/bin/bash
# Harvests on some of a node's GPUs and trains on the others. Both carry on after a requeue.
# Submit it from the repository's root, with actfeed's environment active:
#
#     sbatch examples/train_live.slurm STORE CHECKPOINTS MODEL --hook resid=MODULE --dataset NAME
#
# HARVEST_GPUS sets the split. Move it towards whichever side the other waits for.
# TRAIN_OPTIONS go to train_ddp.py.
#
#SBATCH --job-name=sae-live
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 3)); then
    echo "usage: sbatch examples/train_live.slurm STORE CHECKPOINTS MODEL [HARVEST OPTIONS]" >&2
    exit 2
fi
store=$1 checkpoints=$2
shift 2
read -ra train_options <<<"${TRAIN_OPTIONS:-}"
IFS=, read -ra gpus <<<"$CUDA_VISIBLE_DEVICES"
split=${HARVEST_GPUS:-$((${#gpus[@]} * 3 / 4))}
if ((split < 1 || split >= ${#gpus[@]})); then
    echo "HARVEST_GPUS ($split) must leave each side one of the ${#gpus[@]} GPUs" >&2
    exit 2
fi

# Usage: start_on FIRST COUNT COMMAND...
start_on() {
    local own=${gpus[*]:$1:$2}
    CUDA_VISIBLE_DEVICES=${own// /,} torchrun --standalone --nproc-per-node "$2" "${@:3}" &
}

# A harvest waits for its last follower to come back, so it is stopped when training ends. And
# without cgroups, Slurm loses track of whatever outlives this script.
trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
start_on 0 "$split" --no-python -- actfeed harvest "$@" -o "$store" --keep "${KEEP:-200GiB}"
start_on "$split" $((${#gpus[@]} - split)) -- examples/train_ddp.py "$store" "$checkpoints" \
    --follow --timeout 1800 --where "position > 0" "${train_options[@]}"
training=$!

# Slurm requeues a preempted job by itself, but not one that runs out of time.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1
wait -n # If either side fails, so does the job.
wait "$training"
