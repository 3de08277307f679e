PYTHON ?= python3

BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--no-header --no-annotate

export PATH := $(BIN):$(CURDIR)/.tools/bin:$(PATH)

.PHONY: help install demo lint test test-quick test-faults test-compat lock

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-12s %s\n", $$1, $$2 }' Makefile

install: $(INSTALLED) ## Build .venv, which holds the rayllm command
	$(BIN)/python scripts/provision.py libnuma

demo: $(INSTALLED) ## Run an example DAG on real Airflow, Ray and vLLM
	$(BIN)/python scripts/provision.py libnuma text-model
	$(BIN)/python scripts/demo.py

lint: $(INSTALLED) ## Run ruff, mypy and the import rules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test: lint ## Lint, then run the tests, end to end too
	$(BIN)/python scripts/provision.py libnuma text-model other-models seaweedfs chromium
	$(BIN)/pytest --ignore tests/compat

test-quick: $(INSTALLED) ## Run the tests that start no server and no engine
	$(BIN)/python scripts/provision.py text-model
	$(BIN)/pytest --ignore tests/compat -m "not slow"

test-faults: $(INSTALLED) ## Run the full fault campaign
	$(BIN)/python scripts/provision.py libnuma text-model seaweedfs
	RAYLLM_FAULT_CAMPAIGN=full $(BIN)/pytest tests/faults

test-compat: $(INSTALLED) ## Test the oldest and newest supported versions, packaging and the compose topology
	$(BIN)/python scripts/provision.py libnuma text-model seaweedfs postgresql docker-compose
	$(BIN)/python scripts/compat_environments.py
	$(BIN)/pytest tests/compat

lock: $(INSTALLED) ## Pin requirements/ from pyproject.toml. To upgrade: make lock UPGRADE="-P ray"
	$(COMPILE) $(UPGRADE) pyproject.toml --extra airflow --extra ray --group cpu --group dev \
		--override requirements/overrides.txt -o requirements/dev.txt
	echo uv | $(COMPILE) $(UPGRADE) - -o requirements/uv.txt

# Without compiled bytecode, every process that loads vLLM spends over a minute compiling it.
$(INSTALLED): requirements/dev.txt requirements/uv.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or newer is needed. Name one: make PYTHON=python3.12 install")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements/uv.txt
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --compile-bytecode --require-hashes -r requirements/dev.txt
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --editable .
	touch $@
