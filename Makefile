PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-gpu lint format benchmark

# The CUDA packages install without a GPU too, and the tests use them to compile every kernel.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cu13,dev]"
	touch $@

demo: .venv/installed
	$(BIN)/poolalgo demo

# With loadgroup, the tests that need gigabytes run one at a time.
test: lint
	$(BIN)/pytest --numprocesses=auto --dist loadgroup --quiet $(PYTEST_FLAGS)

test-gpu:
	$(MAKE) test PYTEST_FLAGS=--require-gpu

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $$(find poolalgo/include -name '*.cuh')
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $$(find poolalgo/include -name '*.cuh')

.venv/installed-benchmark: .venv/installed
	$(BIN)/pip install --quiet --editable ".[cu13,benchmark]"
	touch $@

# The C++ peers are built by the machine's nvcc, or else by the one that was just installed.
benchmark: .venv/installed-benchmark
	PATH="$$PATH:$$(echo "$(CURDIR)"/.venv/lib/*/site-packages/nvidia/cu13/bin)" $(BIN)/python -m profiling $(BENCHMARK_FLAGS)
