#!/usr/bin/env bash
# Installs the project as a user would, in a clean environment outside the checkout, and uses it.
# The wheel gets the oldest transformers that the project declares. Run it with `make test-installed`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$PYTHON" -m venv venv
export PATH="$scratch/venv/bin:$PATH"
export HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}" XDG_CACHE_HOME="$scratch/cache"
oldest=$(sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' "$checkout/pyproject.toml")

use_in() (
    mkdir "$1" && cd "$1"
    emdash-guard init
    emdash-guard check suites/
    # The README's loop at its smallest, on the demo model's dashes.
    grep -m 32 punchy suites/prompts/dash-prone.yaml > briefs.yaml
    emdash-guard discover --model demo --prompts briefs.yaml --max-tokens 24 --suite habits.suite.yaml
    gate() { pytest habits.suite.yaml -k dash -q --tb=no -rN "$@"; }
    status=0
    gate --model demo --emdash-out=red || status=$?
    test $status = 1
    emdash-guard fix --run red --minutes 0 --layers 4 --out fixed
    gate --model fixed
    emdash-guard export --model fixed --format gguf --out fix.gguf
    emdash-guard inspect --model demo --prompt "Write a slogan." --json > inspection.json
    grep -q '"dial"' inspection.json
    python -c "import emdash_tui.app, vllm_emdash.plugin"
)

pip install --quiet --no-compile "$TORCH"
pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
pip install --quiet --no-compile dist/*.whl "transformers==$oldest"
use_in from-wheel

# What depends on transformers' insides, on that oldest release.
cp -r "$checkout"/{tests,docs,fixtures,pyproject.toml} .
mkdir benchmarks && cp -r "$checkout"/benchmarks/recorded benchmarks
pytest -q -p no:cacheprovider tests/model tests/steering tests/fitting tests/harm/test_{divergence,evaluate}.py \
    tests/studies/test_{induce,patch}.py

pip uninstall --quiet --yes emdash-guard
# A repository of its own, so that uncommitted work is what gets installed.
git init --quiet --bare repo.git
git -C "$checkout" --git-dir="$scratch/repo.git" --work-tree=. add --all
git -C "$checkout" --git-dir="$scratch/repo.git" --work-tree=. -c user.name=test -c user.email= commit --quiet -m test
pip install --quiet --no-compile "git+file://$scratch/repo.git"
use_in from-git
