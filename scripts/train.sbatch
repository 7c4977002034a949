#!/bin/bash
# Trains in a container, with one SLURM task for each GPU. The arguments are nemo-vlm-train's:
#
#   IMAGE=nemo-vlm.sqsh MOUNTS=/data:/data sbatch --nodes=2 scripts/train.sbatch \
#       experiment=my_recipe.yaml data.train=/data/train.jsonl
#
# An IMAGE that ends in .sif runs in Apptainer, and any other in Pyxis. The folder that the job was
# submitted from is mounted too. It gets the run, in runs/<job name>-<job id>, and the caches.
# So is your HF_HOME, for its token.
#
#SBATCH --job-name=nemo-vlm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
# Five minutes before the time limit, finish the step and save.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

: "${IMAGE:?Set IMAGE to the container image.}"
mounts="$PWD:$PWD${MOUNTS:+,$MOUNTS}"
caches="${XDG_CACHE_HOME:-$PWD/.cache}"
# Downloads go with the other caches, unless you have chosen a place for them.
export HF_HUB_CACHE="${HF_HUB_CACHE:-${HF_HOME:-$caches/huggingface}/hub}"
export HF_XET_CACHE="${HF_XET_CACHE:-${HF_HOME:-$caches/huggingface}/xet}"
# HF_HOME holds the token of `hf auth login`, so it must not follow XDG_CACHE_HOME.
own_caches=${XDG_CACHE_HOME:-~/.cache}
export HF_HOME="${HF_HOME:-$own_caches/huggingface}"
export XDG_CACHE_HOME="$caches"
if [[ -d $HF_HOME ]]; then
    mounts+=",$HF_HOME:$HF_HOME"
fi

if [[ $IMAGE == *.sif ]]; then
    container=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$IMAGE")
else
    container=(
        --container-image="$IMAGE" --container-mounts="$mounts" --container-workdir="$PWD"
        "--container-env=XDG_CACHE_HOME,HF_HOME,HF_HUB_CACHE,HF_XET_CACHE"
    )
fi

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "${container[@]}" \
    nemo-vlm-train trainer.num_nodes="$SLURM_JOB_NUM_NODES" \
    trainer.devices="$SLURM_NTASKS_PER_NODE" "$@"
status=$?

# A run requeues itself where it can reach scontrol, which a container seldom can.
if ((status == 128 + $(kill -l USR1) || status == 128 + $(kill -l USR2))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
