# `make run` and `make test` set up all that they need, in .venv.

PYTHON ?= python3
VENV ?= .venv
# Processes for the tests on the CPU. Those on the GPU run one at a time.
JOBS ?= $(shell nproc)
# Only what this machine can run, so that nobody without a GPU waits for nvcc.
export LATENS_CUDA_ARCHITECTURES ?= native
export PATH := $(abspath $(VENV))/bin:$(PATH)

BIN := $(VENV)/bin
BUILD := $(VENV)/build
SOURCES := pyproject.toml CMakeLists.txt $(shell find cmake include python src -type f -not -name '*.pyc')
CXX_FILES = $(shell find examples include python src tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run test test-sm100 blackwell lint format clean

run: $(VENV)/run.installed
	$(BIN)/python -m latens.demo $(if $(MODEL),--model "$(MODEL)")

test: $(VENV)/test.installed
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m pytest -m "not gpu" --numprocesses $(JOBS) --maxprocesses 8 --dist worksteal

# On Hopper, through a model of Blackwell's instructions.
test-sm100: $(VENV)/test.installed
	tests/tcgen05/run

# On a B200. Any other card refuses the benchmarks.
blackwell: test
	LATENS_BACKEND=sm100 $(BIN)/latens bench --json $(BUILD)/blackwell.json

lint: $(VENV)/lint.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/format.installed
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format

clean:
	rm -rf $(VENV) build

# The build tools live in the environment and not in pip's temporary one, so that rebuilds are incremental.
$(VENV)/tools.installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet cmake ninja 'scikit-build-core>=0.11' 'nanobind>=3.1,<4'
	touch $@

# The formatters alone, at the versions that lint has. Installing the package would compile it.
$(VENV)/format.installed: $(VENV)/tools.installed pyproject.toml
	$(BIN)/python -m pip install --quiet $(shell grep -oE '"(ruff|clang-format)[<=>][^"]*"' pyproject.toml)
	touch $@

EXTRAS_test := [plots,tests]
EXTRAS_lint := [plots,checks]

$(VENV)/%.installed: $(VENV)/tools.installed $(SOURCES)
	$(BIN)/python -m pip install --no-build-isolation --config-settings=build-dir=$(BUILD) \
	    --config-settings=cmake.define.LATENS_TESTS=ON '.$(EXTRAS_$*)'
	touch $@
