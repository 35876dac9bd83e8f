# Everything is installed under .tools/ and .venv/; only Python 3.11 to 3.13 and make are needed.
# uv picks a Python that fits. To choose one: make PYTHON=python3.13
UV := .tools/bin/uv
UV_PIN := uv==0.13.15
BIN := .venv/bin
RUNTIME := .venv/.runtime
DEV := .venv/.dev

# Many container images set this. The tests start hundreds of processes, and each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-all lint format real browser chaos chaos-postgres bench soak check-deploy freeze-format lock clean

demo: $(RUNTIME)
	@$(BIN)/buzz-gateway demo

install: $(RUNTIME)

test: $(DEV)
	$(BIN)/pytest -q -n 4 -m "not slow"

test-all: $(DEV)
	$(BIN)/pytest -q -n 4

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

format: $(DEV)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# The top of tests/real/test_gateway.py lists the variables that name the relay and the agents.
real: $(DEV)
	$(BIN)/pytest -q -rs tests/real tests/relay/test_contract.py tests/tools/test_real_agents.py \
		tests/relay/test_media.py tests/tools/test_uploads.py tests/tools/test_downloads.py tests/tools/test_direct_messages.py \
		tests/prompts tests/cli/setup/test_enroll_from_app.py tests/cli/setup/test_retire.py

CHROMIUM ?= chromium
browser: $(DEV)
	@$(UV) pip install -q --python .venv --group browser -c requirements-dev.txt
	BUZZ_TEST_BROWSER="$(CHROMIUM)" $(BIN)/pytest -q tests/console/test_browser.py $(ARGS)

# make chaos ARGS="--seed 7 --kills 25 --messages 1000"
chaos: $(DEV)
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-postgres: $(DEV)
	$(BIN)/python -m tests.chaos --postgres $(ARGS)

# make bench BUZZ_ACP=path/to/buzz-acp ARGS="--quick --only intake"
bench: $(DEV)
	$(BIN)/python -m bench $(if $(BUZZ_ACP),--buzz-acp "$(BUZZ_ACP)") $(ARGS)

soak: $(DEV)
	$(BIN)/python -m bench.soak $(ARGS)

check-deploy: $(DEV)
	deploy/check

# Writes the dump of the store's newest format, which the tests of every later release upgrade.
freeze-format: $(DEV)
	$(BIN)/python -m tests.store.sample

COMPILE := $(UV) pip compile -q --universal --python-version 3.11 --generate-hashes --no-header --no-annotate --all-extras
lock: $(UV)
	$(COMPILE) pyproject.toml -o requirements.txt
	$(COMPILE) --group dev -c requirements.txt pyproject.toml -o requirements-dev.txt

clean:
	rm -rf .venv .tools dist

# Some systems ship Python with pip but without venv, and others the other way round.
$(UV):
	@{ $(or $(PYTHON),python3) -m venv .tools && .tools/bin/pip install -q --disable-pip-version-check $(UV_PIN); } \
		|| { rm -rf .tools && $(or $(PYTHON),python3) -m pip install -q --target .tools $(UV_PIN); }

$(BIN)/python: | $(UV)
	@$(UV) venv -q $(if $(PYTHON),--python $(PYTHON)) .venv

# A sandboxed worker cannot write bytecode, so it would compile its imports at every start.
$(RUNTIME): requirements.txt pyproject.toml | $(BIN)/python $(UV)
	@echo "Installing into .venv" >&2
	@$(UV) pip install -q --python .venv --compile-bytecode --require-hashes -r requirements.txt
	@$(UV) pip install -q --python .venv --no-deps -e .
	@touch $@

$(DEV): requirements-dev.txt $(RUNTIME)
	@$(UV) pip install -q --python .venv --compile-bytecode --require-hashes -r requirements-dev.txt
	@touch $@
