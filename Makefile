# Each target sets up what it needs in $(VENV), on top of the packages that $(PYTHON) already has.
PYTHON ?= python3
VENV ?= .venv-make
# Passed on to pytest, the demo or the benchmark.
ARGS ?=

RUN := PATH="$(abspath $(VENV))/bin:$$PATH"
PREPARE := $(PYTHON) tools/prepare_env.py $(VENV)
CMAKE_DIR := build/cmake
BUILD := $(RUN) python tools/build_in_place.py
CXX_FILES = $(shell find csrc tests/cpp -name '*.h' -o -name '*.cpp' -o -name '*.cu*')

.PHONY: demo demo-gpt demo-distill demo-hf test check-models benchmark wheel install-test
.PHONY: cpp-test aarch64-test lint clean

demo:
	$(PREPARE) demo
	$(BUILD)
	$(RUN) python examples/mnist.py $(ARGS)

demo-gpt:
	$(PREPARE)
	$(BUILD)
	$(RUN) python examples/gpt.py $(ARGS)

demo-distill:
	$(PREPARE)
	$(BUILD)
	$(RUN) python -m examples.distill $(ARGS)

demo-hf:
	$(PREPARE) hf trl
	$(BUILD)
	$(RUN) python examples/finetune.py $(ARGS)
	$(RUN) python examples/dpo.py $(ARGS)

test:
	$(PREPARE) test benchmark
	$(BUILD)
	$(RUN) python -m pytest -q $(ARGS)

check-models:
	$(PREPARE) test
	$(BUILD)
	$(RUN) PYTHONPATH=. python tests/support/check_models.py $(ARGS)

benchmark:
	$(PREPARE) benchmark
	$(BUILD)
	$(RUN) python -m benchmarks $(ARGS)

SANITIZERS := memcheck racecheck initcheck synccheck
.PHONY: sanitize sanitizer-build $(SANITIZERS)

sanitize: $(SANITIZERS)

sanitizer-build:
	$(PREPARE) test
	$(BUILD)

# With its cache, torch would hide a stray access inside one large allocation.
$(SANITIZERS): sanitizer-build
	$(RUN) PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $@ --error-exitcode 1 \
		$(SANITIZER_FLAGS) python tests/support/sanitized_calls.py

# A stray access may show in torch's kernels, but a race of ours cannot.
racecheck: SANITIZER_FLAGS = --kernel-name kernel_substring=xent
# The tool's own estimate of the barriers overflows.
synccheck: SANITIZER_FLAGS = --kernel-name kernel_substring=xent --num-cuda-barriers 1024

wheel:
	$(PREPARE) wheel
	$(RUN) python tools/build_wheel.py $(ARGS)

install-test:
	$(PREPARE) test
	$(RUN) python -m pytest -q -m install --noconftest tests/package/test_installs.py $(ARGS)

cpp-test:
	$(PREPARE) cpp
	$(RUN) cmake -S . -B $(CMAKE_DIR) -G Ninja $(ARGS)
	$(RUN) cmake --build $(CMAKE_DIR)
	$(RUN) ctest --test-dir $(CMAKE_DIR) --output-on-failure

# It needs Debian's g++-aarch64-linux-gnu and qemu-user.
aarch64-test:
	$(MAKE) cpp-test CMAKE_DIR=build/aarch64 ARGS="--toolchain tools/aarch64.cmake $(ARGS)"

lint:
	$(PREPARE) lint test demo benchmark
	$(RUN) python -m ruff check
	$(RUN) python -m ruff format --check
	$(RUN) python -m mypy
	$(RUN) clang-format --dry-run --Werror $(CXX_FILES)
	find csrc/core csrc/cpu csrc/cuda tests/cpp -name '*.cpp' | \
		$(RUN) xargs -P "$$(nproc)" -I FILE clang-tidy --quiet FILE -- -std=c++17 -Wall -Wextra -Icsrc

clean:
	rm -rf build dist *.egg-info softmax_xent/*.so softmax_xent/_include
