#!/bin/sh
# Adds snug to the Python that holds vLLM, and changes no package that is there.
set -eu
clone=$(dirname "$0")/..
pins=$(mktemp)
trap 'rm "$pins"' EXIT

# A plain `pip install` may replace vLLM, or its torch, with whichever builds the index has.
python3 -m pip list --format=freeze > "$pins"
PYTHONPATH="$clone" python3 -P -c 'from engine_ext.extend.releases import require_supported_vllm as check; check()'
python3 -m pip install --no-cache-dir --constraint "$pins" 'pyarrow>=20' 'vllm-router>=0.1.17'
python3 -m pip install --no-cache-dir --no-deps "$clone"
