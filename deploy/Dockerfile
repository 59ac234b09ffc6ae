# One image for the head and the workers. It has not been built, or run in a cloud.
#   docker build -f deploy/Dockerfile -t REGISTRY/raymerge .
# The full image, since vLLM compiles kernels. Its wheels bring CUDA, and the host the driver.
FROM python:3.11-bookworm

# Ray's launcher needs rsync and ssh, and KubeRay's probes need wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md /src/
COPY raymerge /src/raymerge
RUN pip install --no-cache-dir "/src[cluster,llm,vllm]"

# No token belongs in an image: the cluster supplies them.
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_local_fs_capacity_threshold=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
