# A target sets up what it needs in .venv, but for the two that test on GPUs.
PYTHON ?= python3
BIN := .venv/bin
CORE_SOURCES := setup.py $(shell find common_csrc -type f)
CPP_SOURCES := $(shell find common_csrc paddle_ops torch_ops tests -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')
BUILD_TESTS := tests/package/test_install.py tests/numerics/test_standalone.py
# The demo imports a small part of its packages, so it leaves their bytecode to Python. That also
# keeps each process that a test starts from compiling twinstep again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint requirements-dev.txt
DEMO_PACKAGES := torch paddlepaddle scikit-learn numpy safetensors filelock packaging
COMPILE := $(BIN)/python setup.py --quiet build_ext --inplace
TWO_AT_ONCE := --no-print-directory --jobs=2

.PHONY: build test build-test compat demo bench lint format trainers-test gpu-test paddle-gpu-test clean

# pip and the compiler each leave a core idle at times, so they run side by side.
build:
	@$(MAKE) $(TWO_AT_ONCE) .venv/.built .venv/.installed

.venv/.created: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) setuptools pybind11
	echo "$(CURDIR)/py" >"$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/twinstep.pth"
	@touch $@

.venv/.installed-for-demo: .venv/.created
	$(INSTALL) $(DEMO_PACKAGES)
	@touch $@

# It follows the demo's packages, so that two pips never write to .venv at once.
.venv/.installed: .venv/.installed-for-demo
	$(INSTALL) --requirement requirements-dev.txt
	$(BIN)/python -m compileall -qq .venv/lib || true  # Some files are for other Pythons.
	@touch $@

# The tests read the machine code of several architectures. This build also serves the demo.
.venv/.built: .venv/.created $(CORE_SOURCES)
	TWINSTEP_CUDA_ARCHS="$${TWINSTEP_CUDA_ARCHS:-all}" $(COMPILE)
	@touch $@ .venv/.built-for-demo

.venv/.built-for-demo: .venv/.created $(CORE_SOURCES)
	TWINSTEP_CUDA_ARCHS="$${TWINSTEP_CUDA_ARCHS:-9.0+PTX}" $(COMPILE)
	@touch $@

# The first import compiles a framework's operators.
import-%:
	$(BIN)/python -c "import twinstep.$*"

# The tests' processes share the cores, so a thread that spins while it waits holds up another.
test build-test trainers-test: export OMP_WAIT_POLICY := PASSIVE
test build-test trainers-test: export OPENBLAS_NUM_THREADS := 1

test: build
	$(BIN)/python -m pytest -n 2 --dist worksteal $(BUILD_TESTS:%=--ignore=%) $(ARGS)

# The tests that compile the core again: clean installs, sanitizers, Arm and other vector widths.
build-test: build
	$(BIN)/python -m pytest $(BUILD_TESTS) $(ARGS)

# The trainers that cannot share .venv: see tests/overlays.
trainers-test: build
	bash tests/overlays/run.sh $(ARGS)

# Other framework versions and ways to install. It downloads several GB into .venv-compat.
compat: build
	bash tests/compat.sh $(ARGS)

demo:
	@$(MAKE) $(TWO_AT_ONCE) .venv/.built-for-demo .venv/.installed-for-demo
	@$(MAKE) $(TWO_AT_ONCE) import-torch import-paddle
	$(BIN)/python examples/digits.py

bench: build
	$(BIN)/python -m twinstep bench $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)

format: .venv/.installed
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP_SOURCES)

# Offline, in the environment of $(PYTHON), which needs one GPU framework, NumPy and pytest.
gpu-test:
	PYTHON=$(PYTHON) bash tests/gpu/run.sh

# paddlepaddle-gpu: over stand-in GPUs in .venv-paddle-gpu, or on real ones with $(PYTHON)'s wheel.
paddle-gpu-test:
	PYTHON=$(PYTHON) bash tests/paddle_gpu/run.sh $(ARGS)

clean:
	rm -rf build .venv/.built* py/twinstep/*.so py/*.egg-info
