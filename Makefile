# Everything is installed under .tools/ and .venv/; only Python 3.11 to 3.13 and make are needed.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
RUNTIME := .venv/.runtime
DEV := .venv/.dev

.PHONY: chaos chaos-postgres demo install test lint format lock clean

demo: $(RUNTIME)
	@$(BIN)/buzz-gateway demo

install: $(RUNTIME)

test: $(DEV)
	$(BIN)/pytest -q -n 4

# The top of tests/real/test_gateway.py lists the variables that name the relay and the agents.
.PHONY: real
real: $(DEV)
	$(BIN)/pytest -q -rs tests/real tests/relay/test_contract.py tests/tools/test_real_agents.py

# For example: make chaos CHAOS="--seed 7 --kills 25 --messages 1000"
chaos: $(DEV)
	$(BIN)/python -m tests.chaos $(CHAOS)

chaos-postgres: $(DEV)
	$(BIN)/python -m tests.chaos --postgres $(CHAOS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(DEV)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

COMPILE := $(UV) pip compile -q --universal --python-version 3.11 --generate-hashes --no-header --no-annotate --all-extras
lock: $(UV)
	$(COMPILE) pyproject.toml -o requirements.txt
	$(COMPILE) --group dev -c requirements.txt pyproject.toml -o requirements-dev.txt

clean:
	rm -rf .venv .tools dist

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install -q --disable-pip-version-check 'uv==0.13.15'

$(BIN)/python: | $(UV)
	$(UV) venv -q --python $(PYTHON) .venv

$(RUNTIME): requirements.txt pyproject.toml | $(BIN)/python $(UV)
	$(UV) pip install -q --python .venv --require-hashes -r requirements.txt
	$(UV) pip install -q --python .venv --no-deps -e .
	@touch $@

$(DEV): requirements-dev.txt $(RUNTIME)
	$(UV) pip install -q --python .venv --compile-bytecode --require-hashes -r requirements-dev.txt
	@touch $@

# make bench BUZZ_ACP=path/to/buzz-acp ARGS="--quick --only intake"
.PHONY: bench soak
bench: $(DEV)
	$(BIN)/python -m bench $(if $(BUZZ_ACP),--buzz-acp "$(BUZZ_ACP)") $(ARGS)

soak: $(DEV)
	$(BIN)/python -m bench.soak $(ARGS)

.PHONY: check-deploy
check-deploy: $(DEV)
	deploy/check
