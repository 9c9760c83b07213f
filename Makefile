PYTHON ?= python3
BIN := .venv/bin
PYRIGHT := .venv/node_modules/.bin/pyright
MCP_SERVERS := .venv/mcp-servers/.installed
NPM_PACKAGES := .venv/npm/.installed
NODE := .venv/node/bin/node

# The editable install links each file, so it is redone when a source folder gains or loses one.
SOURCES := pyproject.toml $(shell find actors messages pytest_callboard runtime -type d -not -name __pycache__)
INSTALL := $(BIN)/python -m pip install --quiet --config-settings editable_mode=strict --editable

.PHONY: run test test-slow lint soak bench bench-peers clean

run: .venv/.local
	@$(BIN)/python -m callboard.cli.demo

test: MARKS := not slow
test-slow: MARKS := slow
test-slow: $(if $(shell command -v npm),$(MCP_SERVERS) $(NPM_PACKAGES))
test-slow: $(if $(shell command -v micromamba),$(NODE))

# Many tests start Python, which would compile it all each time if it may not write bytecode.
test test-slow: .venv/.dev
	@$(BIN)/python -m compileall -q build/__editable__*
	$(BIN)/python -m pytest -n 3 --dist loadfile --no-loadscope-reorder -m '$(MARKS)'

# These use Callboard as its users do. build/docs has the programs from the pages.
USER_CODE := build/docs examples tests/static_types.py

lint: .venv/.dev $(PYRIGHT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict -p callboard -p pytest_callboard
	$(BIN)/python -m tests.support.docs build/docs
	$(BIN)/mypy --strict $(USER_CODE)
	$(PYRIGHT) --pythonpath $(BIN)/python $(USER_CODE)
	$(BIN)/lint-imports

soak: .venv/.dev
	$(BIN)/python -m tests.simulation --runs 100000
	$(BIN)/python -m tests.simulation.replays --runs 1000
	$(BIN)/python -m tests.torture.kills 1000
	$(BIN)/python -m tests.torture.rewind_kills 200
	$(BIN)/python -m tests.torture.cluster
	SOAK=1 $(BIN)/python -m pytest tests/torture

bench: .venv/.dev
	$(BIN)/python -m bench.peers --installed --peers floor callboard
	$(BIN)/python -m bench.served
	$(BIN)/python -m bench.streams
	$(BIN)/python -m bench.failover
	$(BIN)/python -m bench.poolers
	$(BIN)/python -m bench.at_rest
	$(BIN)/python -m bench.waiting
	$(BIN)/python -m bench.long_session
	$(BIN)/python -m bench.many_clients
	$(BIN)/python -m bench.snapshots
	$(BIN)/python -m bench.find_max
	$(BIN)/python -m bench.opening

bench-peers: .venv/.dev $(if $(shell command -v micromamba),$(NODE))
	$(BIN)/python -m bench.peers
	$(BIN)/python -m bench.replicas

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Callboard needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Microsoft publishes pyright on npm. The package of that name on PyPI is someone else's wrapper.
$(PYRIGHT): | $(BIN)/python
	npm install --loglevel error --no-audit --no-fund --no-save --prefix .venv pyright@1.1.414

# In a folder of their own, since each `npm install` removes what another put in its folder.
$(MCP_SERVERS): | $(BIN)/python
	npm install --loglevel error --no-audit --no-fund --no-save --ignore-scripts --prefix $(@D) \
	  @modelcontextprotocol/server-everything@2026.8.31 \
	  @modelcontextprotocol/server-filesystem@2026.8.31
	@touch $@

# The chat protocols' own clients, what the example page is built with, and the accessibility check.
$(NPM_PACKAGES): Makefile | $(BIN)/python
	npm install --loglevel error --no-audit --no-fund --no-save --ignore-scripts --prefix $(@D) \
	  @ag-ui/client@1.0.5 @ai-sdk/react@4.0.192 ai@7.1.5 axe-core@4.14.1 esbuild@0.28.2 \
	  react@19.3.1 react-dom@19.3.1 zod@4.6.7
	@touch $@

# Those clients need a newer Node than Debian's. Without micromamba, tests try the one on the PATH.
$(NODE): | $(BIN)/python
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv/node --channel conda-forge 'nodejs>=22'

.venv/.local .venv/.dev: .venv/.%: $(SOURCES) | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@
