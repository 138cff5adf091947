# Each target installs what it needs. The C++ build is in build/, and the Python environment in .venv/.
PYTHON ?= python3
JOBS ?= $(shell nproc)
# So many sources are compiled as one, which spares LibTorch's headers. 1 rebuilds sooner after an edit.
UNITY ?= 12
MODEL ?= HuggingFaceTB/SmolLM2-135M
READERS ?= safetensors config recipe checkpoint onnx
FUZZ_SECONDS ?= 600
# Debian's default, 14, cannot read C++23.
CLANG_FORMAT ?= clang-format-22
CLANG_TIDY ?= clang-tidy-22
TIDY_OPENMP ?= libomp-22-dev
# A regular expression. The default leaves out only CUDA and generated code.
TIDY_FILES ?= ^(?!.*onnx[_-]proto).*[.](cpp|cxx)$$

BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/uv pip install --compile-bytecode --python $(BIN)/python
# The example on ONNX Runtime's C++ API is built where micromamba can install that.
ONNXRUNTIME := $(if $(shell command -v micromamba),$(CURDIR)/build/onnxruntime)
CONFIGURE := cmake -S . -G Ninja -DPython_EXECUTABLE=$(BIN)/python \
  -DWRAPQ_ONNX=ON -DWRAPQ_PYTHON=ON -DWRAPQ_TESTS=ON -DWRAPQ_EXAMPLES=ON -DWRAPQ_BENCHMARKS=ON \
  -DWRAPQ_ONNXRUNTIME_DIR=$(ONNXRUNTIME)
CXX_FILES = $(shell find benchmarks examples include observers python src tests wrappers \
  -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# GCC 16 and CMake 4.4 must be on the PATH. Debian's older g++ serves nvcc.
BUILD_PACKAGES := g++ ninja-build ccache libeigen3-dev nlohmann-json3-dev libprotobuf-dev \
  protobuf-compiler libgtest-dev libgmock-dev libbenchmark-dev python3-venv python3-dev

# Paths under this folder are hashed as relative ones, so another clone finds this one's results.
export CCACHE_BASEDIR := $(CURDIR)

.PHONY: all packages configure demo test sanitized sanitize fuzz lint tidy format stub bench gpu-deps gpu test-gpu bench-gpu clean
.NOTPARALLEL:

all: configure
	cmake --build build -j $(JOBS)

packages:
	@bash cmake/install-packages.sh $(BUILD_PACKAGES)

$(BIN)/uv: | packages
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

# The editable install compiles nothing: the build in build/ puts the extension beside the Python sources.
.venv/installed: pyproject.toml | $(BIN)/uv
	$(PIP) --group dev
	$(PIP) --no-build-isolation --config-setting wheel.cmake=false --editable .
	touch $@

$(CURDIR)/build/onnxruntime:
	micromamba create --yes --quiet --prefix $@ --channel conda-forge onnxruntime-cpp

configure: .venv/installed | packages $(ONNXRUNTIME)
	$(CONFIGURE) -B build -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=$(UNITY)

demo: all
	$(BIN)/wrapq quantize $(MODEL) -o build/demo/model.onnx
	$(BIN)/python examples/generate.py build/demo/model.onnx $(MODEL)

# valgrind stands in for a CPU without VNNI, and chromium opens a study's page.
test: all
	@bash cmake/install-packages.sh valgrind chromium
	ctest --test-dir build --output-on-failure --no-tests=error -j $(JOBS)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist worksteal

# libFuzzer is Clang's, so the sanitizers' build is too.
sanitized: .venv/installed | packages
	@bash cmake/install-packages.sh clang-22 libclang-rt-22-dev llvm-22
	cmake -S . -B build/sanitized -G Ninja -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_COMPILER=clang++-22 \
	  -DCMAKE_CXX_FLAGS=--gcc-install-dir=$$(dirname $$(g++ -print-libgcc-file-name)) \
	  -DWRAPQ_FUZZ=ON -DWRAPQ_TESTS=ON -DWRAPQ_CUDA=OFF -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=$(UNITY)
	cmake --build build/sanitized -j $(JOBS)

sanitize: sanitized
	ctest --test-dir build/sanitized --output-on-failure --no-tests=error -j $(JOBS)

# What a fuzzer has found, and its corpus, stay in build/fuzz.
fuzz: all sanitized
	$(BIN)/python tests/fuzz/seeds.py build/fuzz
	cd build/fuzz && printf '%s\n' $(READERS) | xargs -P $(JOBS) -I READER ../sanitized/tests/fuzz/READER_fuzzer READER \
	  -max_total_time=$(FUZZ_SECONDS) -timeout=10 -verbosity=0 -print_final_stats=1 -artifact_prefix=READER-

lint: .venv/installed
	@bash cmake/install-packages.sh $(CLANG_FORMAT)
	@$(CLANG_FORMAT) --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(MAKE) tidy

# Parsing LibTorch's headers is most of clang-tidy's time, so each target is checked as one unity file.
tidy: .venv/installed | packages $(ONNXRUNTIME)
	@bash cmake/install-packages.sh $(CLANG_TIDY) $(TIDY_OPENMP)
	$(CONFIGURE) -B build/tidy -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
	  -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON
	cmake --build build/tidy --target wrapq_onnx_proto
	run-$(CLANG_TIDY) -quiet -j $(JOBS) -p build/tidy -config-file .clang-tidy \
	  -header-filter '^$(CURDIR)/(benchmarks|examples|include|observers|python|src|tests|wrappers)/' \
	  '$(TIDY_FILES)'

format: .venv/installed
	@bash cmake/install-packages.sh $(CLANG_FORMAT)
	@$(CLANG_FORMAT) -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Run this after changing python/bindings.
stub: all
	$(BIN)/pybind11-stubgen wrapq._C --output-dir python --exit-code
	$(BIN)/ruff check --fix-only python/wrapq/_C.pyi
	$(BIN)/ruff format python/wrapq/_C.pyi

# BENCH has the options of benchmarks/suite.py, such as where the data is.
bench: all
	$(BIN)/python benchmarks/suite.py $(BENCH)
	build/src/kernels/benchmarks/wrapq_kernel_benchmarks

# A GPU machine may have no network and no root. Fill this folder elsewhere, and copy it with the sources.
GPU_DEPS := $(CURDIR)/.gpu-deps
GPU_SITE := $(CURDIR)/build/gpu/site
GPU_ENV := WRAPQ_REQUIRE_GPU=1 PYTHONPATH=$(GPU_SITE):$(GPU_DEPS)/python \
  LD_LIBRARY_PATH=$(GPU_DEPS)/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}

gpu-deps: | packages
	PYTHON=$(PYTHON) bash cmake/fill-gpu-deps.sh $(GPU_DEPS)

# Builds against the torch of $(PYTHON), into a package of its own, and installs nothing.
gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU here.")'
	@test -d $(GPU_DEPS) || { echo 'Run `make gpu-deps` first, on a machine with a network.' >&2; exit 1; }
	mkdir -p $(GPU_SITE)
	tar -C python --exclude '*.so' --exclude __pycache__ -c wrapq | tar -C $(GPU_SITE) -x
	$(GPU_ENV) cmake -S . -B build/gpu -DPython_EXECUTABLE=$$(command -v $(PYTHON)) \
	  -DCMAKE_PREFIX_PATH=$(GPU_DEPS)/usr -DCMAKE_LIBRARY_OUTPUT_DIRECTORY_RELEASE=$(GPU_SITE)/wrapq \
	  -DWRAPQ_LEAST_GCC=13 -DWRAPQ_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native -DWRAPQ_PYTHON=ON -DWRAPQ_TESTS=ON \
	  -DWRAPQ_ONNX_DIR=$(GPU_DEPS)/onnx $$(command -v ninja >/dev/null && echo -G Ninja) $(GPU_CMAKE_FLAGS)
	$(GPU_ENV) cmake --build build/gpu -j $(JOBS) --target wrapq_python wrapq_kernel_tests

test-gpu: gpu
	$(GPU_ENV) ctest --test-dir build/gpu --output-on-failure --no-tests=error -R wrapq_kernel_tests
	$(GPU_ENV) $(PYTHON) -m pytest tests/gpu

bench-gpu: gpu
	$(GPU_ENV) $(PYTHON) benchmarks/gpu.py

clean:
	rm -rf build python/wrapq/*.so
