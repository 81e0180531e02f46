PYTHON ?= python3
# Replace this to take another build: make test TORCH=torch
TORCH ?= torch==2.13.0
MICROMAMBA ?= micromamba
SERVERS ?= .venv-servers
BIN := .venv/bin
# Python compiles the few modules that are used, which is much quicker than compiling them all.
INSTALL := pip install --quiet --no-compile
DEMO := emdash-runs/demo
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
IN_DEMO := cd $(DEMO) && PATH="$(abspath .venv-demo/bin):$$PATH"
DEMO_GATE := pytest habits.suite.yaml -k "preamble or easy" -q --tb=no -rN
# These are slow, so they have a target of their own.
PLACEMENT := tests/test_device_placement.py

.PHONY: demo test test-placement test-integrations test-vllm test-servers test-installed gpu-report lint

demo: .venv-demo/ready
	@rm -rf $(DEMO) && mkdir -p $(DEMO)
	@echo "\n1. Find a small model's habits, in short answers."
	@$(IN_DEMO) emdash-guard discover --model $(DEMO_MODEL) --max-tokens 64 --suite habits.suite.yaml
	@echo "\n2. Gate the first of those habits. The gate must fail."
	@$(IN_DEMO) $(DEMO_GATE) --model $(DEMO_MODEL) --emdash-out=red; test $$? = 1
	@echo "\n3. Remove it. Three minutes are too few to rule out all harm, and the report says so."
	@$(IN_DEMO) emdash-guard fix --run red --minutes 3 --out fixed
	@echo "\n4. The same gate must now pass."
	@$(IN_DEMO) $(DEMO_GATE) --model fixed --emdash-out=green
	@echo "\n5. Export the fix for llama.cpp and ollama."
	@$(IN_DEMO) emdash-guard export --model fixed --format gguf --out fix.gguf
	@echo "\nThe before-and-after page is $(DEMO)/fixed/report.html."

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile \
		--ignore=$(PLACEMENT)

test-placement: .venv/ready
	$(BIN)/pytest $(PLACEMENT)

test-integrations: .venv/ready
	$(BIN)/pytest tests/integrations

test-vllm: .venv-vllm/ready
	.venv-vllm/bin/pytest tests/vllm_engine tests/vllm_plugin/test_guard_rows.py

test-servers: .venv/ready $(SERVERS)/ollama/bin/ollama $(SERVERS)/llama.cpp/bin/llama-server
	PATH="$(abspath $(SERVERS))/ollama/bin:$(abspath $(SERVERS))/llama.cpp/bin:$$PATH" \
		$(BIN)/pytest tests/servers

test-installed:
	PYTHON="$(PYTHON)" TORCH="$(TORCH)" tests/installed/check.sh

# It needs no network, so it takes the packages that are there.
gpu-report:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) benchmarks/gpu_report.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It leaves out the tools for development, which take minutes to install.
.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/$(INSTALL) "$(TORCH)"
	.venv-demo/bin/$(INSTALL) --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) "$(TORCH)"
	$(BIN)/$(INSTALL) --editable ".[dev]"
	touch $@

# The makers' CUDA wheel, without its GPU libraries and with the stand-ins that let it run on a CPU.
ENGINE := tests/vllm_engine
.venv-vllm/ready: pyproject.toml $(ENGINE)/requirements.txt $(wildcard $(ENGINE)/cpu_support/*/*.py)
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/$(INSTALL) "$(TORCH)"
	.venv-vllm/bin/$(INSTALL) --no-deps --requirement $(ENGINE)/requirements.txt
	.venv-vllm/bin/$(INSTALL) --no-warn-conflicts --editable . ./$(ENGINE)/cpu_support
	touch $@

# A prefix each: installed together, ollama loads llama.cpp's ggml and aborts.
CONDA_FORGE := $(MICROMAMBA) create --quiet --yes --override-channels --channel conda-forge
$(SERVERS)/ollama/bin/ollama:
	$(CONDA_FORGE) --prefix $(abspath $(SERVERS))/ollama 'ollama=0.24.*=cpu*'

$(SERVERS)/llama.cpp/bin/llama-server:
	$(CONDA_FORGE) --prefix $(abspath $(SERVERS))/llama.cpp 'llama.cpp=*=cpu*'
