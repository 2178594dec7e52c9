# Each target sets up what it needs, in .venv and .clients.

PYTHON ?= python3
# Most tests wait on real processes, so there are more workers than cores.
WORKERS ?= 6
export CLIENTS_DIR ?= .clients

BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -q -n $(WORKERS)
BENCH := $(BIN)/python -m benchmarks
# As a variable, the constraints also bind the environment in which pip builds the package.
INSTALL := PIP_CONSTRAINT=constraints.txt $(BIN)/python -m pip -qq install

.PHONY: demo test test-clients test-kernel lint bench proto reference clients page

demo: .venv/package.installed
	@$(BIN)/python examples/demo.py

test: .venv/dev.installed page
	$(PYTEST) --ignore=tests/clients $(PYTEST_ARGS)

# Other people's Mesos clients and Jupyter, which are large to install.
test-clients: .venv/dev.installed clients
	$(PYTEST) tests/clients $(PYTEST_ARGS)

# QEMU and loop devices strain the kernel, so these run one at a time, and only when asked for.
test-kernel: .venv/dev.installed
	$(BIN)/python -m pytest -q -m kernel $(PYTEST_ARGS)

lint: .venv/dev.installed web/node_modules/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	cd web && npm run --silent lint

# As root, with the programs that .ci/run installs. It ends with the table of leads over Mesos.
bench: .venv/dev.installed page
	@$(INSTALL) hyperqueue
	$(BENCH).preemption_round
	$(BENCH).cores
	$(BENCH) tenfold --timeout 900
	$(BENCH) page --timeout 900
	$(BENCH).failover
	$(BENCH).containers
	$(BENCH).peers xargs hyperqueue dask runrig
	$(BENCH).leads

reference: .venv/dev.installed
	$(BIN)/python -m tools.render_job_options
	$(BIN)/python -m tools.render_page_types
	$(BIN)/python -m tools.render_reference
	$(BIN)/python -m tools.surface

proto: .venv/dev.installed
	$(BIN)/python -m tools.render_proto

clients:
	@for part in python go jupyter; do \
	    bash tests/clients/install.sh "$(CLIENTS_DIR)" $$part || \
	        echo "The third-party $$part clients cannot be installed here; their tests will be skipped."; \
	done

page:
	@$(MAKE) --silent web/node_modules/.installed && cd web && npm run --silent build || \
	    echo "The web page cannot be built without Node.js and npm; its tests will be skipped."

web/node_modules/.installed: web/package.json
	@cd web && npm install --silent
	@touch $@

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
