#!/bin/sh
# Tests the trainer examples and the frameworks' recipes against the real packages, in four
# environments under .venv.
set -eu
cd "$(dirname "$0")/../.."
export WANDB_MODE=disabled HF_HUB_DISABLE_TELEMETRY=1

# Each stage takes NAME 'MODULE, ...' REQUIREMENT...

install() {
    folder=.venv/$1
    shift 2
    set -- "$@" hypothesis==6.177.3 pytest==9.2.0 pytest-timeout==2.4.0
    wanted="$* $(cat pyproject.toml storage/actfeed_storage/kernels/c/* | cksum)"
    if [ ! -f "$folder/installed" ] || [ "$(cat "$folder/installed")" != "$wanted" ]; then
        echo "Installing $folder"
        "${PYTHON:-python3}" -m venv "$folder"
        "$folder/bin/python" -m pip install --disable-pip-version-check --quiet "$@"
        # Every environment builds the kernels in the same place.
        flock .venv "$folder/bin/python" -m pip install --disable-pip-version-check --quiet \
            -e . "$@"
        echo "$wanted" >"$folder/installed"
    fi
}

# It runs the folder of tests that NAME gives, up to any dash.
check() {
    # The tests skip a package that is absent, so first make sure that these are not.
    ".venv/$1/bin/python" -c "import $2"
    status=0
    report=$(".venv/$1/bin/python" -m pytest "tests/${1%%-*}") || status=$?
    printf '%s\n' "$report"
    return $status
}

one_half() {
    # The hook names are compared with the last release that has HookedTransformer.
    $1 trainers-lens 'transformer_lens.loading_from_pretrained' \
        torch==2.13.0 transformer-lens==3.9.0 transformers==5.27.1

    # Both need torchvision, and so a CUDA build of torch. overcomplete calls a function that
    # matplotlib 3.11 has dropped, and dictionary_learning's nnsight dates from transformers 4.
    $1 trainers-torchvision 'dictionary_learning, overcomplete' \
        torch==2.14.1 torchvision==0.29.1 overcomplete==0.3.0 matplotlib==3.10.9 \
        dictionary-learning==0.1.0 nnsight==0.3.7 transformers==4.57.6 diffusers==0.39.0
}

other_half() {
    $1 trainers 'sae_lens, sparsify' \
        torch==2.13.0 sae-lens==6.57.2 transformer-lens==4.5.0 transformers==5.23.0 \
        datasets==5.2.0 eai-sparsify==1.3.3

    $1 frameworks 'accelerate, jax, lightning, optax, torchdata, transformers' \
        torch==2.13.0 accelerate==1.16.0 transformers==5.27.1 lightning==2.6.6 torchdata==0.11.0 \
        jax==0.10.2 optax==0.2.9
}

# The halves take a core each.
trap wait EXIT
for stage in install check; do
    one_half $stage &
    other_half $stage
    wait $!
done
