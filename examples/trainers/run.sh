#!/bin/sh
# Tests the trainer examples and the frameworks' recipes against the real packages, in three
# environments under .venv. The second holds torchvision and a CUDA build of torch: about 7 GB.
set -eu
cd "$(dirname "$0")/../.."
export WANDB_MODE=disabled HF_HUB_DISABLE_TELEMETRY=1

# check NAME 'MODULE, ...' REQUIREMENT...
# It runs the folder of tests that NAME gives, up to any dash.
check() {
    folder=.venv/$1 tests=tests/${1%%-*} modules=$2
    shift 2
    wanted="$* $(cksum <pyproject.toml)"
    if [ ! -f "$folder/installed" ] || [ "$(cat "$folder/installed")" != "$wanted" ]; then
        "${PYTHON:-python3}" -m venv "$folder"
        "$folder/bin/python" -m pip install --disable-pip-version-check -e . "$@" \
            hypothesis==6.177.3 pytest==9.2.0 pytest-timeout==2.4.0
        echo "$wanted" >"$folder/installed"
    fi
    # The tests skip a package that is absent, so first make sure that these are not.
    "$folder/bin/python" -c "import $modules"
    "$folder/bin/python" -m pytest "$tests"
}

check trainers 'sae_lens, sparsify' \
    torch==2.13.0 sae-lens==6.57.2 transformer-lens==4.5.0 transformers==5.23.0 datasets==5.2.0 \
    eai-sparsify==1.3.3

# The hook names are compared with the last release that has HookedTransformer.
check trainers-lens 'transformer_lens.loading_from_pretrained' \
    torch==2.13.0 transformer-lens==3.9.0 transformers==5.27.1

# Both need torchvision. overcomplete calls a function that matplotlib 3.11 has dropped, and
# dictionary_learning's nnsight dates from transformers 4.
check trainers-torchvision 'dictionary_learning, overcomplete' \
    torch==2.14.1 torchvision==0.29.1 overcomplete==0.3.0 matplotlib==3.10.9 \
    dictionary-learning==0.1.0 nnsight==0.3.7 transformers==4.57.6 diffusers==0.39.0

check frameworks 'accelerate, jax, lightning, optax, torchdata, transformers' \
    torch==2.13.0 accelerate==1.16.0 transformers==5.27.1 lightning==2.6.6 torchdata==0.11.0 \
    jax==0.10.2 optax==0.2.9
