# The operator, the agent and the inspection pod. BASE is any image with Python 3.14 or later and pip.
ARG BASE=docker.io/library/python:3.14-slim
FROM ${BASE}
ARG PIP_INDEX_URL

RUN --mount=type=bind,target=/source \
    python3 -m venv --without-pip /opt/shardwright \
 && python3 -m pip --python /opt/shardwright install --no-cache-dir \
        --constraint /source/constraints.txt '/source[operator,agent]'

LABEL org.opencontainers.image.title="Shardwright operator" org.opencontainers.image.licenses="Apache-2.0"
# kopf looks up the user name, and /etc/passwd has no entry for this UID or for one that the cluster assigns.
ENV PATH=/opt/shardwright/bin:${PATH} PYTHONUNBUFFERED=1 USER=shardwright
USER 65532:65532
ENTRYPOINT ["shardwright"]
