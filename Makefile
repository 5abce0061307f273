# Every target sets up what it needs in $(VENV). Choose the interpreter with `make test PYTHON=python3.13`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := api data diagnostics inference models
INSTALL := $(BIN)/python -m pip install --quiet --config-settings editable_mode=strict --editable
PYTEST := OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2
LOWEST ?= .venv-lowest

# The examples' helpers serve the benchmarks too.
RUN := PYTHONPATH=benchmarks:examples $(BIN)/python
BENCHMARKS := $(addprefix bench-,speed real startup growth sampling accuracy intervals heldout replication batches choice likelihoods graphs differences)
PAPERS := $(addprefix paper-,loadings regression networks survival)

.PHONY: demo test test-ci test-long test-lowest lint examples papers bench install extras bench-gpu bench-cell_types $(BENCHMARKS) $(PAPERS)

demo: install
	$(BIN)/multistudy demo

test: install
	$(PYTEST) --dist loadfile --durations 5

test-ci: install
	$(PYTEST) -m ci

test-long: install
	$(PYTEST) -m 'long or ci'

# The quick tests, with the oldest release of each dependency that pyproject.toml allows. Those suit Python 3.11.
test-lowest: install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -r pyproject.toml --extra test
	$(BIN)/uv pip install --quiet --python $(LOWEST) --no-deps --reinstall .
	OPENBLAS_NUM_THREADS=1 $(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p multistudy

# These take options in ARGS, as in `make examples papers ARGS=--quick`.
examples: extras
	for example in examples/[0-9]*.py; do $(BIN)/python $$example $(ARGS) || exit 1; done

papers: $(PAPERS)

$(PAPERS): paper-%: extras
	$(RUN) benchmarks/papers/$*.py $(ARGS)

bench: $(BENCHMARKS)

$(BENCHMARKS) bench-gpu bench-cell_types: bench-%: extras
	$(RUN) benchmarks/$*.py $(ARGS)

extras: install
	$(INSTALL) '.[bench]'

# The editable install links to each file, so it is redone when the list of files or the project changes.
install:
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@state=$$( (pwd; cat pyproject.toml; find $(SOURCE) -type f -not -path '*/__pycache__/*' | sort) | cksum); \
	test -d build && test "$$state" = "$$(cat $(VENV)/installed 2>/dev/null)" || \
	{ echo "Installing into $(VENV)"; $(INSTALL) '.[dev]' && echo "$$state" > $(VENV)/installed; }
