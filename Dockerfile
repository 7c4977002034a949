# For GPUs, with NVIDIA's torch and Apex:  docker build -t nemo-vlm .
# Small, for CPUs:  docker build -t nemo-vlm --build-arg BASE=python:3.11-slim .
ARG BASE=nvcr.io/nvidia/pytorch:26.04-py3
FROM ${BASE}

# Where torch comes from if the base has none.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY pyproject.toml requirements.txt /opt/nemo-vlm/
COPY scripts/install.sh /opt/nemo-vlm/scripts/
COPY conf /opt/nemo-vlm/conf
COPY nemo_vlm /opt/nemo-vlm/nemo_vlm
RUN PIP_NO_CACHE_DIR=1 /opt/nemo-vlm/scripts/install.sh python3 '/opt/nemo-vlm[quantize]'

# Open to every user, so that `docker run --user` can match the owner of a mounted folder.
RUN useradd --uid 10001 --home-dir /workspace --no-create-home trainer \
    && install -d -m 1777 /workspace /workspace/runs /workspace/.cache
ENV HOME=/workspace USER=trainer
USER 10001
WORKDIR /workspace
VOLUME ["/workspace/runs", "/workspace/.cache"]
ENTRYPOINT ["nemo-vlm-train"]
