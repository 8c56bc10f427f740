# From the repository's root:  docker build -f deploy/Dockerfile -t stageward .
# One image serves as coordinator and as agent. Add your workloads' libraries in an image built on it.
FROM python:3.12-slim

# For 'compile', Triton builds a module with gcc, against the base image's Python.h. On the CPU torch calls g++ and openssl.
# NCCL loads the verbs libraries for InfiniBand and RoCE, and without them uses TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc g++ libc6-dev openssl libibverbs1 ibverbs-providers \
    && rm -r /var/lib/apt/lists/*

ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"
COPY pyproject.toml README.md /src/
COPY core /src/core
COPY proto /src/proto
COPY coordinator /src/coordinator
COPY worker /src/worker
COPY cli /src/cli
RUN pip install --no-cache-dir "/src[huggingface]" && useradd --create-home --uid 1000 stageward

USER 1000
WORKDIR /home/stageward
EXPOSE 7410 7411
ENTRYPOINT ["stageward"]
