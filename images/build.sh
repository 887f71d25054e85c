#!/usr/bin/env bash
# usage: images/build.sh [operator] [cuda] [rocm] [xpu]        default: operator and cuda
#
#   REGISTRY       HOST/PATH prefix of the images, which are then pushed. Unset: localhost/shardwright, and no push
#   TAG            default: the project's version, which is the chart's default tag
#   BUILDER        default: the first of docker, podman and buildah on PATH
#   OPERATOR_BASE, CUDA_BASE, ROCM_BASE, XPU_BASE        other base images, such as a mirror's
#   PIP_INDEX_URL  another package index. It is recorded in the image history, so it must not contain a password
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
  echo "images/build.sh: $1" >&2
  exit 2
}

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' pyproject.toml)
vllm=$(sed -n 's/^engine = .*"vllm==\([^"]*\)".*/\1/p' pyproject.toml)
builder=${BUILDER:-$(command -v docker || command -v podman || command -v buildah)} ||
  fail "needs docker, podman or buildah"

(($#)) || set -- operator cuda
for image; do
  [[ $image =~ ^(operator|cuda|rocm|xpu)$ ]] || fail "no image named '$image'; choose from operator, cuda, rocm and xpu"
done

for image; do
  kind=engine name=engine-$image
  case $image in
    operator) kind=operator name=operator base=${OPERATOR_BASE:-} ;;
    cuda) base=${CUDA_BASE:-docker.io/vllm/vllm-openai:v$vllm} ;;
    rocm) base=${ROCM_BASE:-docker.io/vllm/vllm-openai-rocm:v$vllm} ;;
    xpu) base=${XPU_BASE:-docker.io/vllm/vllm-openai-xpu:v$vllm} ;;
  esac
  reference=${REGISTRY:-localhost/shardwright}/$name:${TAG:-$version}
  "$builder" build --file "images/$kind.Dockerfile" --tag "$reference" \
    --label "org.opencontainers.image.version=$version" \
    ${base:+--build-arg "BASE=$base"} ${PIP_INDEX_URL:+--build-arg "PIP_INDEX_URL=$PIP_INDEX_URL"} .
  [[ -z ${REGISTRY:-} ]] || "$builder" push "$reference"
  echo "$reference"
done
