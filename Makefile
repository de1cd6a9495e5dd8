PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
# A further requirement for pip.
ALSO ?=
BIN := $(VENV)/bin

.PHONY: demo test test-learning test-oldest lint docs bench

demo: $(VENV)/installed
	out=runs/demo-$$(date +%Y%m%d-%H%M%S); \
	$(BIN)/acktr train CartPole-v1 --steps 50k --out $$out && $(BIN)/acktr eval $$out

test: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not learning"

test-learning: $(VENV)/installed-dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m learning

# The oldest TensorFlow that we support, which is the one that TPUs have.
test-oldest:
	$(MAKE) test VENV=.venv-oldest ALSO=tensorflow~=2.20.0

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/installed
	$(BIN)/python -m scripts.write_references

bench: $(VENV)/installed-envpool $(PEERS)/installed
	$(BIN)/python -m scripts.bench_speed --peer-python $(PEERS)/bin/python

# PyTorch and JAX stay out of our own environment.
$(PEERS)/installed: scripts/peer-requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -q -r $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e . $(ALSO)
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]" $(ALSO)
	touch $@
