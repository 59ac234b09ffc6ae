# One image for the head and the workers. It has not been built, or run in a cloud.
#   docker build -f deploy/Dockerfile -t REGISTRY/raymerge .
# The full image, since vLLM compiles kernels. Its wheels bring CUDA 13, for which the host's
# driver must be 580 or later.
FROM python:3.11-bookworm

# Ray's launcher needs rsync and ssh, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY raymerge /src/raymerge
RUN pip install --no-cache-dir "/src[cluster,llm,vllm]"
# IFEval counts sentences with it.
RUN python -m nltk.downloader -e -d /usr/local/share/nltk_data punkt_tab

# No token belongs in an image: the cluster supplies them.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_local_fs_capacity_threshold=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and tells no one.
ENV PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
