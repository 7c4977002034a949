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
# A container seldom has scontrol, so a run that wants to be requeued creates this file instead.
export NEMO_VLM_REQUEUE_FILE="$PWD/.requeue-$SLURM_JOB_ID"
rm -f "$NEMO_VLM_REQUEUE_FILE" # an earlier attempt may have been killed before it removed its own

if [[ $IMAGE == *.sif ]]; then
    container=(apptainer exec --nv --bind "$mounts" --pwd "$PWD" "$IMAGE")
else
    container=(
        --container-image="$IMAGE" --container-mounts="$mounts" --container-workdir="$PWD"
        "--container-env=XDG_CACHE_HOME,HF_HOME,HF_HUB_CACHE,HF_XET_CACHE,NEMO_VLM_REQUEUE_FILE"
    )
fi

srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" "${container[@]}" \
    nemo-vlm-train trainer.num_nodes="$SLURM_JOB_NUM_NODES" \
    trainer.devices="$SLURM_NTASKS_PER_NODE" "$@"
status=$?

# One task of an array has the array's own id, which would requeue all of them.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}
# The status alone is not enough: it is 143 or 137 if srun has killed a task that was still exiting.
was_warned() {
    rm "$NEMO_VLM_REQUEUE_FILE" 2>/dev/null ||
        ((status == 128 + $(kill -l USR1) || status == 128 + $(kill -l USR2)))
}
was_preempted() {
    ((status != 0)) && scontrol show job "$job" | grep -q 'PreemptTime=[0-9]'
}
if was_warned || was_preempted; then
    echo "Requeueing job $job." >&2
    scontrol requeue "$job"
fi
exit "$status"
