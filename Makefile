PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iproto
GENERATE = $(PROTOC) --python_out=$(1) --pyi_out=$(1) $(patsubst proto/%,%,$(wildcard proto/stageward_proto/*.proto)) && \
	$(PROTOC) --grpc_python_out=$(1) stageward_proto/control.proto
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

# The tests start hundreds of processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# Installing, linting and testing all spend much of their time waiting, so they run side by side.
MAKEFLAGS += --jobs=3

# The simulated GPU has two devices, so that small jobs have one for each rank and larger ones share them.
# Hosts that spin would take the cores from other tests, so the tests for which that matters switch it on themselves.
SIMULATED := PATH="$(CURDIR)/$(BIN):$$PATH" SIM_DRIVER_LOCK=1 SIM_GPUS=2 SIM_SPIN=0 tests/simulated_gpu/run
JOBS_ON_GPU := @tests/simulated_gpu/cross_section.txt
PAGES_ON_GPU := tests/coordinator/dashboard/test_on_gpu.py
# These need no GPU, but hold Stageward against the torch that is installed.
AGAINST_TORCH := tests/cli/test_launch_flags.py tests/worker/test_private_torch.py

.PHONY: demo check test test-full test-gpu gpu-wheels test-cpu test-simulated test-older-torches test-newest-on-cpu simulated-gpu lint stubs install programs

demo: install
	$(BIN)/stageward run examples/demo.yaml

check: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not processes and not full" --ignore tests/gpu --ignore tests/simulated_gpu

test: lint simulated-gpu test-cpu
	$(MAKE) --no-print-directory test-simulated MARKS='$(MARKS)' JOBS_ON_GPU=$(JOBS_ON_GPU)

test-full: MARKS := -m ""
test-full: JOBS_ON_GPU := tests/jobs
test-full: test
	$(MAKE) --no-print-directory test-older-torches
	$(MAKE) --no-print-directory test-newest-on-cpu

# Many tests wait for a time limit to pass, so three at once keep two cores busy.
test-cpu: install programs
	$(BIN)/pytest -n 3 --dist loadfile --device cpu --ignore tests/gpu --ignore tests/simulated_gpu $(MARKS)

test-simulated: simulated-gpu
	$(SIMULATED) pytest -n 2 --dist loadfile tests/gpu tests/simulated_gpu $(AGAINST_TORCH) $(PAGES_ON_GPU) $(JOBS_ON_GPU) $(MARKS)

# The last torch that has the old NCCL back end, and the oldest that we declare.
test-older-torches:
	SIM_TORCH=2.15.0 TORCH_DIST_USE_NCCL2=0 $(MAKE) --no-print-directory test-simulated
	SIM_TORCH=2.11.0 $(MAKE) --no-print-directory test-simulated

# The torch that pip gives a user who has no GPU is a CUDA build too.
test-newest-on-cpu: simulated-gpu
	PATH="$(CURDIR)/$(BIN):$$PATH" SIM_GPUS=0 tests/simulated_gpu/run pytest -n 3 --dist loadfile --device cpu tests/jobs tests/scripts

simulated-gpu: install programs
	$(SIMULATED) python -c "import torch._dynamo"

# For a machine that has its own torch, a GPU, and perhaps no network.
test-gpu:
	$(PYTHON) tests/gpu/offline.py install
	.venv-gpu/bin/python -m tests.gpu.report

gpu-wheels: install
	$(BIN)/python tests/gpu/offline.py gather $(ONLY)

lint: install .venv-protoc/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror tests/simulated_gpu/*/*.cpp tests/simulated_gpu/*/*.h
	$(BIN)/mypy
	$(BIN)/lint-imports
	@fresh=$$(mktemp -d) && trap 'rm -r $$fresh' EXIT && \
	$(call GENERATE,$$fresh) && \
	for stub in $$fresh/stageward_proto/*; do \
		cmp $$stub proto/stageward_proto/$${stub##*/} || { echo "The stubs are stale: run make stubs"; exit 1; }; \
	done

stubs: .venv-protoc/installed
	$(call GENERATE,proto)

install: .venv/installed

# The tests start their own Redis and browser, make network namespaces, compile the simulated GPU, and follow the tutorial.
programs:
	@missing=$$(for pair in redis-server:redis-server chromium:chromium ip:iproute2 g++:g++ fuser:psmisc \
		nginx:nginx-light promtool:prometheus; do \
		command -v $${pair%:*} >/dev/null || echo $${pair#*:}; done); \
	[ -z "$$missing" ] || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends $$missing; }

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -qq --no-compile "$(TORCH)"
	$(BIN)/pip install -qq --no-compile -e ".[dev]"
	touch $@

# Stubs from this generator load on protobuf 5.29 and later; those from newer ones do not.
.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install -qq grpcio-tools==1.71.2
	touch $@
