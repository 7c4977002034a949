# mkdir -p data runs
# export RUN_AS="$(id -u):$(id -g)"
# docker compose run --rm gpu model=qwen2_5_vl_3b peft=lora data.train=/data/train.jsonl run_dir=runs/first
# docker compose run --rm cpu nemo-vlm-evaluate model.pretrained=runs/first data.val=/data/val.jsonl
name: nemo-vlm

x-common: &common
  user: ${RUN_AS:-10001} # who owns the run's files
  init: true # forwards signals, and reaps the processes of a rank that was killed
  stop_grace_period: 5m # time to finish the step and save
  environment:
    - HF_TOKEN
    - WANDB_API_KEY
  volumes:
    # Docker would create a missing folder for root, and the run could not write to it.
    - type: bind
      source: ${RUNS_DIR:-./runs}
      target: /workspace/runs
      bind: { create_host_path: false }
    - ${DATA_DIR:-./data}:/data:ro
    - cache:/workspace/.cache

# Each service has a profile, so that only the one that you name is built and started.
services:
  gpu:
    <<: *common
    profiles: [gpu]
    image: nemo-vlm
    build: .
    ipc: host # NCCL needs more shared memory than the default
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

  cpu:
    <<: *common
    profiles: [cpu]
    image: nemo-vlm:cpu
    build:
      context: .
      args:
        BASE: python:3.11-slim

volumes:
  cache:
    name: nemo-vlm-cache
