PYTHON ?= python3
FAULTS ?= 100
BIN := .venv/bin
KERNELS := storage/actfeed_storage/kernels/c
HEADERS = $(shell $(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
PROTO := actfeed_proto/v1/actfeed.proto
# An old generator, so that the generated code runs on protobuf 5 to 7. It is kept apart from the
# environment because it pins protobuf itself.
PROTOC := PYTHONPATH=.venv/protoc $(BIN)/python -m grpc_tools.protoc -I proto
RAY := 2.60.0

.PHONY: setup demo test test-slow test-gpu test-trainers test-slurm test-ray test-package \
	test-sanitized lint proto bench bench-peers chaos soak

setup: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard $(KERNELS)/*)
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt -e ".[dev]"
	touch $@

.venv/protoc: | setup
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --target $@ grpcio-tools==1.66.2

.venv/ray-$(RAY): | setup
	$(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt --target $@ \
		"ray[train]==$(RAY)"

demo: setup
	$(BIN)/python examples/demo.py

# Many tests start a process, which would compile the source again where bytecode is not written.
test: setup
	$(BIN)/python -m compileall -q proto storage server client cli
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

test-gpu: setup
	$(BIN)/python -m benchmarks.gpu --check
	$(BIN)/python -m pytest -m cuda
	$(BIN)/python -m benchmarks.gpu

test-trainers:
	PYTHON=$(PYTHON) examples/trainers/run.sh

test-slurm: setup
	tests/clusters/alone.sh $(BIN)/python -m pytest tests/clusters/test_slurm.py

test-ray: setup .venv/ray-$(RAY)
	PYTHONPATH=$(CURDIR)/.venv/ray-$(RAY) \
		tests/clusters/alone.sh $(BIN)/python -m pytest tests/clusters/test_ray.py

test-package:
	PYTHON=$(PYTHON) tests/package/run.sh

test-sanitized: setup
	tests/storage/kernels/sanitized.sh $(BIN)/python

lint: setup .venv/protoc
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)/*
	for instructions in -UACTFEED_PORTABLE -DACTFEED_PORTABLE; do \
		$(CC) -std=gnu11 -O3 -Wall -Wextra -Wconversion -Wshadow -Werror $$instructions -shared -fPIC \
			-isystem $(HEADERS) $(KERNELS)/*.c -o /dev/null || exit 1; \
	done
	$(BIN)/python -c 'import actfeed_storage.kernels._native'
	$(BIN)/lint-imports
	rm -rf build/proto && mkdir -p build/proto
	$(PROTOC) --python_out=build/proto --pyi_out=build/proto $(PROTO)
	for file in $$(cd build/proto && find . -type f); do \
		cmp build/proto/$$file proto/$$file || { echo 'Run "make proto".'; exit 1; }; \
	done

proto: .venv/protoc
	$(PROTOC) --python_out=proto --pyi_out=proto $(PROTO)

bench: setup
	$(BIN)/python -m benchmarks

bench-peers: setup
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.harvest --saelens

chaos: setup
	$(BIN)/python -m benchmarks.chaos --faults $(FAULTS)
	$(BIN)/python -m benchmarks.live_chaos --kills 100

soak: setup
	$(BIN)/python -m benchmarks.soak --clients 256 --minutes 10
