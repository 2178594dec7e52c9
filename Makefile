# Each target sets up what it needs, in .venv and .clients.

PYTHON ?= python3
# Most tests wait on real processes, so there are more workers than cores.
WORKERS ?= 6
WORKLOADS ?= churn wake crowd state register spawn
export CLIENTS_DIR ?= .clients

BIN := .venv/bin
# As a variable, the constraints also bind the environment in which pip builds the package.
INSTALL := PIP_CONSTRAINT=constraints.txt $(BIN)/python -m pip -qq install

.PHONY: demo test lint bench proto clients

demo: .venv/package.installed
	@$(BIN)/python examples/demo.py

test: .venv/dev.installed clients
	$(BIN)/python -m pytest -q -n $(WORKERS) $(PYTEST_ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/dev.installed
	@set -e; for workload in $(WORKLOADS); do $(BIN)/python -m benchmarks $$workload; done
	@$(BIN)/python -m benchmarks.preemption_round

proto: .venv/dev.installed
	$(BIN)/python -m tools.render_proto

clients:
	@for part in python go; do \
	    bash tests/clients/install.sh "$(CLIENTS_DIR)" $$part || \
	        echo "The third-party $$part clients cannot be installed here; their tests will be skipped."; \
	done

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Runrig needs Python 3.11 or later: make PYTHON=...")'
	@$(PYTHON) -m venv .venv

.venv/package.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Runrig in .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/dev.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing Runrig and its development tools in .venv"
	@$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/package.installed
