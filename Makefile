PYTHON ?= python3
BIN := .venv/bin
BENCHMARK := .venv/benchmark

.PHONY: demo test test-gpu sanitize lint format benchmark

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

# Every kernel under compute-sanitizer. The tests of waiting are left out, since the tool itself waits, and synccheck
# gets no device loop, since it takes any barrier inside one for a fault.
SANITIZED := (test_scratch_is_not or not TestShared or test_vectors and rows) \
	and not (busy or wait or compile or cpp_program or both_sides or constant or 3000000 or past_what)
SANITIZE = compute-sanitizer --tool $(1) --target-processes all --report-api-errors no --error-exitcode 1 \
	$(BIN)/pytest --numprocesses=5 --quiet -m "not xdist_group" -k "$(SANITIZED) $(2)" \
	tests/algorithms tests/arrays/test_vector.py tests/user_kernels/test_device_headers.py
sanitize: .venv/installed
	POOLALGO_DEBUG=1 $(call SANITIZE,memcheck)
	$(call SANITIZE,racecheck)
	$(call SANITIZE,synccheck,and not a_loop_thins)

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

# The peers pin their own CUDA packages, so they get an environment apart from that of the tests.
$(BENCHMARK)/installed: pyproject.toml
	$(PYTHON) -m venv $(BENCHMARK)
	$(BENCHMARK)/bin/pip install --quiet --editable ".[cu13,benchmark]"
	touch $@

# The C++ peers are built by the machine's nvcc, or else by the one that was just installed.
benchmark: $(BENCHMARK)/installed
	PATH="$$PATH:$$(echo "$(CURDIR)"/$(BENCHMARK)/lib/*/site-packages/nvidia/cu13/bin)" \
		$(BENCHMARK)/bin/python -m profiling $(BENCHMARK_FLAGS)
