PYTHON ?= python3
BIN := .venv/bin
BENCHMARK := .venv/benchmark

CUDA ?= $(if $(shell nvidia-smi 2>/dev/null | grep 'CUDA Version: 12'),cu12,cu13)
CU12 := .venv/check-cu12

.PHONY: demo test test-gpu test-imitated check-cu12 check-package sanitize lint format benchmark

# The CUDA packages install without a GPU too, and the tests use them to compile every kernel.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[cu13,dev]"
	touch $@

.venv/demo-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$*]"
	touch $@

demo: .venv/demo-$(CUDA)/installed
	$(<D)/bin/poolalgo demo

# With loadgroup, the tests that need gigabytes run one at a time.
test: lint
	$(BIN)/pytest --numprocesses=auto --dist loadgroup --quiet $(PYTEST_FLAGS)

test-gpu:
	$(MAKE) test PYTEST_FLAGS=--require-gpu

# The algorithms on a GPU that stands in for other machines: see tests/imitations.py.
test-imitated: .venv/installed
	for name in t4 mps green old-driver; do \
		$(BIN)/pytest --numprocesses=auto --dist loadgroup --quiet --require-gpu --imitate=$$name \
			tests/algorithms tests/graphs/test_control.py || exit; \
	done

# Needs no GPU. NVRTC=12.6 takes the oldest compiler in place of the latest.
check-cu12:
	$(PYTHON) -m venv --clear $(CU12)
	$(CU12)/bin/pip install --quiet ".[cu12]" pytest pytest-xdist hypothesis scipy \
		$(if $(NVRTC),"nvidia-cuda-nvrtc-cu12==$(NVRTC).*")
	$(CU12)/bin/pip check
	$(CU12)/bin/python -m pytest --numprocesses=auto --quiet tests/planning/test_compile.py tests/backends/test_bindings.py

# The wheel is built from the sdist. Each way to install then runs the demo, away from the checkout.
check-package: .venv/installed
	rm -rf dist
	$(BIN)/python -m build
	$(BIN)/twine check --strict dist/*
	for source in "$(CURDIR)"/dist/*.whl "git+file://$(CURDIR)"; do \
		place=$$(mktemp -d) && (cd $$place && $(PYTHON) -m venv env && env/bin/pip install --quiet "$$source" \
			&& env/bin/poolalgo demo --device cpu); status=$$?; rm -rf $$place; [ $$status = 0 ] || exit 1; \
	done

# Every kernel under compute-sanitizer. Left out are the tests of waiting, since the tool itself waits, one of peak
# memory, which reads higher under it, one that needs a real device loop, and some large sorts, for their time.
SANITIZED := (test_scratch_is_not or not TestShared or test_vectors and rows) and not (busy or wait or does_not_store \
	or assigns_another or compile or cpp_program or both_sides or constant or 3000000 or past_what or just_fill)
SANITIZE = compute-sanitizer --tool $(1) --target-processes all --report-api-errors no --error-exitcode 1 \
	$(BIN)/pytest --numprocesses=$(2) --quiet --imitate=no-loops -m "not xdist_group" -k "$(SANITIZED) $(3)" \
	tests/algorithms tests/arrays/test_vector.py tests/user_kernels/test_device_headers.py
# racecheck keeps each launch's accesses on the host. Even one launch at a time, this test takes about 27 GiB there.
HUNGRY := one_graph_serves_any_keys
sanitize: .venv/installed
	POOLALGO_DEBUG=1 $(call SANITIZE,memcheck,5)
	$(call SANITIZE,racecheck,5,and not $(HUNGRY))
	$(call SANITIZE,racecheck --force-synchronization-limit 1,0,and $(HUNGRY))
	$(call SANITIZE,synccheck,5)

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
