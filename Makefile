PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/installed
	out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/acktr train CartPole-v1 --steps 50k --out $$out && $(BIN)/acktr eval $$out

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed-envpool
	$(BIN)/python -m scripts.bench_speed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@
