# snug on vLLM's official image. From the root of a clone:
#
#   docker build -f deploy/Dockerfile -t vllm-snug:0.2.0 .
ARG VLLM_VERSION=0.36.0
FROM vllm/vllm-openai:v${VLLM_VERSION}

# The image keeps its entry point, which is `vllm serve`.
RUN --mount=type=bind,target=/tmp/snug,rw sh /tmp/snug/deploy/install.sh
