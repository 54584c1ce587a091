# `make serve` and `make test` need only Python 3.11 or later: they set up .venv themselves.
PYTHON ?= python3
CONFIG ?= serve_config.yaml
BIN := .venv/bin
# pip would take minutes to compile every module. Python compiles the few that are used, and must keep them.
INSTALL := $(BIN)/pip install --quiet --no-compile
# conftest.py makes the groups, and orders them.
PARALLEL ?= --numprocesses 2 --dist loadgroup --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all lint check-deploy

serve: .venv/.serve
	exec $(BIN)/lapstrake serve --config "$(CONFIG)"

test: .venv/.dev
	$(BIN)/pytest $(PARALLEL)

# Also the repeats of a behaviour for more cases, the cold compiles, and the checks.
test-all: .venv/.dev
	$(BIN)/pytest --all $(PARALLEL)
	$(BIN)/pytest --all checks

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# Packaging and deployment. Some checks need outside programs: Prometheus, kube-apiserver, Valkey, Chromium, ip and nft.
check-deploy: .venv/.dev
	$(BIN)/pytest checks

# torch goes first and alone, so that no other package picks its build.
.venv/.serve: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.serve
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@
