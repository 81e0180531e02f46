PYTHON ?= python3
# Replace this to take another build: make test TORCH=torch
TORCH ?= torch==2.13.0
MICROMAMBA ?= micromamba
SERVERS ?= .venv-servers
BIN := .venv/bin
GATE := $(BIN)/pytest -q
# One register at full size: in a quick run, a single dash breaks a bound.
RATES := suites/rates.suite.yaml -k conversational
STOCK := emdash-runs/demo-stock
CAUGHT := emdash-runs/demo-caught
# These are slow, so they have a target of their own.
PLACEMENT := tests/test_device_placement.py

.PHONY: demo test test-placement test-integrations test-vllm test-servers test-installed gpu-report lint

demo: .venv/ready
	@rm -rf $(STOCK) $(CAUGHT)
	@echo "\n1. A quick run of the rate tests, on a model without the dash habit."
	$(GATE) suites/rates.suite.yaml --emdash-quick --model HuggingFaceTB/SmolLM2-135M-Instruct --emdash-out=$(STOCK); test $$? -le 1
	@grep -q '"errors": {}' $(STOCK)/run.json
	@echo "\n2. The demo model has an induced habit, so the conversational rate tests must fail."
	$(GATE) $(RATES) --model demo --tb=no -rN --emdash-out=$(CAUGHT); test $$? = 1
	@grep -q '"errors": {}' $(CAUGHT)/run.json
	@echo "\n3. The same tests, with its circuit applied."
	$(GATE) $(RATES) --model demo --emdash-circuit=demo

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

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The makers' CUDA wheel, without its GPU libraries and with the stand-ins that let it run on a CPU.
ENGINE := tests/vllm_engine
.venv-vllm/ready: pyproject.toml $(ENGINE)/requirements.txt $(wildcard $(ENGINE)/cpu_support/*/*.py)
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet "$(TORCH)"
	.venv-vllm/bin/pip install --quiet --no-deps --requirement $(ENGINE)/requirements.txt
	.venv-vllm/bin/pip install --quiet --no-warn-conflicts --editable . ./$(ENGINE)/cpu_support
	touch $@

# A prefix each: installed together, ollama loads llama.cpp's ggml and aborts.
CONDA_FORGE := $(MICROMAMBA) create --quiet --yes --override-channels --channel conda-forge
$(SERVERS)/ollama/bin/ollama:
	$(CONDA_FORGE) --prefix $(abspath $(SERVERS))/ollama 'ollama=0.24.*=cpu*'

$(SERVERS)/llama.cpp/bin/llama-server:
	$(CONDA_FORGE) --prefix $(abspath $(SERVERS))/llama.cpp 'llama.cpp=*=cpu*'
