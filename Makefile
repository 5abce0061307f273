# Every target sets up what it needs in $(VENV). Choose the interpreter with `make test PYTHON=python3.13`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := api data diagnostics inference models
INSTALL := $(BIN)/python -m pip install --quiet --config-settings editable_mode=strict --editable

.PHONY: demo test test-long lint examples bench bench-accuracy bench-speed bench-heldout bench-graphs install

demo: install
	$(BIN)/multistudy demo

test: install
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 5

test-long: install
	$(BIN)/pytest -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p multistudy

examples: install
	for example in examples/*.py; do $(BIN)/python $$example || exit 1; done

bench: bench-accuracy bench-speed bench-heldout bench-graphs

bench-accuracy bench-speed bench-heldout bench-graphs: bench-%: install
	$(INSTALL) '.[bench]'
	$(BIN)/python benchmarks/$*.py $(ARGS)

# The editable install links to each file, so it is redone when the list of files or the project changes.
install:
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@state=$$( (pwd; cat pyproject.toml; find $(SOURCE) -type f -not -path '*/__pycache__/*' | sort) | cksum); \
	test -d build && test "$$state" = "$$(cat $(VENV)/installed 2>/dev/null)" || \
	{ echo "Installing into $(VENV)"; $(INSTALL) '.[dev]' && echo "$$state" > $(VENV)/installed; }
