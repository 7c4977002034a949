# For GPUs, with NVIDIA's torch and Apex:  docker build -t nemo-vlm .
# Small, for CPUs:  docker build -t nemo-vlm --build-arg BASE=python:3.11-slim .
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}

# Open to every user, so that `docker run --user` can match the owner of a mounted folder.
RUN useradd --uid 10001 --home-dir /workspace --no-create-home trainer \
    && install -d -m 1777 /workspace /workspace/runs /workspace/.cache

# The dependencies come before the source, so that a change to it does not install them again.
WORKDIR /opt/nemo-vlm
COPY pyproject.toml requirements.txt ./
COPY scripts/install.sh scripts/list_dependencies.py scripts/
# Where torch and torchvision come from if the base has no torch.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=optuna,quantize,torchvision
RUN export PIP_NO_CACHE_DIR=1 \
    && python3 scripts/list_dependencies.py "$EXTRAS" > dependencies.txt \
    && xargs -a dependencies.txt -d '\n' scripts/install.sh python3

COPY conf conf
COPY nemo_vlm nemo_vlm
COPY scripts/entrypoint.sh scripts/
# COPY keeps the checkout's permissions, which a strict umask limits to the owner.
RUN chmod 755 scripts scripts/entrypoint.sh \
    && python3 -m pip install --no-cache-dir --no-index --no-build-isolation --no-deps .

ENV HOME=/workspace USER=trainer
USER 10001
WORKDIR /workspace
VOLUME ["/workspace/runs", "/workspace/.cache"]
ENTRYPOINT ["/opt/nemo-vlm/scripts/entrypoint.sh"]
