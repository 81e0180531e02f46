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
oldest=$(sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' "$checkout/pyproject.toml")

use_in() (
    mkdir "$1" && cd "$1"
    emdash-guard init
    emdash-guard check suites/
    # The demo model has the habit: tests must fail, and every one must reach a verdict.
    status=0
    pytest suites/ --model demo --emdash-quick -q --tb=no -rN --emdash-out=run --emdash-cache=../cache || status=$?
    test $status = 1
    grep -q '"errors": {}' run/run.json
    emdash-guard inspect --model demo --prompt "Write a slogan." --json > inspection.json
    grep -q '"dial"' inspection.json
    python -c "import emdash_tui.app, vllm_emdash.plugin"
)

pip install --quiet "$TORCH"
pip wheel --quiet --no-deps --wheel-dir dist "$checkout"
pip install --quiet dist/*.whl "transformers==$oldest"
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
pip install --quiet "git+file://$scratch/repo.git"
use_in from-git
