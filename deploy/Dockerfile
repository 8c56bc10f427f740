# From the repository's root:  docker build -f deploy/Dockerfile -t stageward .
# One image serves as coordinator and as agent. Add your workloads' libraries in an image built on it.
FROM python:3.12-slim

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
