# The system's own Python comes first: Slurm's hooks and other users' jobs must be able to run it.
PYTHON ?= $(shell for p in /usr/bin/python3 /usr/bin/python3.[0-9][0-9] python3; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PACKAGES := PYTHON=$(or $(PYTHON),python3) sh slurm_power/lab/install-packages.sh

.PHONY: demo test test-slow test-jobs test-torch test-gpu test-vm test-docker docker-up docker-demo docker-shell docker-down lint chaos soak fuzz bench bench-torch bench-docker docs clean packages test-packages deb rpm test-dist

# Where Slurm cannot be installed, the demo runs the twin.
demo: OR_GO_ON := || true
demo: .venv/installed
	@$(BIN)/slurm-power demo

# In the order of their names, since the slow cluster tests would otherwise start last and end alone.
# Under PYTHONDONTWRITEBYTECODE, each of their many processes would otherwise compile the package again.
test: lint
	$(BIN)/python -m compileall -q slurm_power
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder -m "not slow"

test-slow: .venv/dev-installed
	$(BIN)/pytest -n 4 --dist loadfile -m slow

test-jobs: .venv/dev-installed
	$(BIN)/pytest tests/cluster/long

test-torch: .venv/torch-installed
	$(BIN)/pytest tests/torch

# It needs an NVIDIA GPU, and sets no limit.
test-gpu: .venv/torch-installed
	$(BIN)/pytest -rP tests/hardware
	$(BIN)/python benchmarks/smoother.py

bench-torch: .venv/torch-installed
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/python benchmarks/smoother.py

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# These need a Docker engine; see docs/reference/testing.md.
docker-up: .venv/installed
	PYTHON=$(BIN)/python docker/cluster.sh up

docker-demo docker-shell docker-down:
	@docker/cluster.sh $(@:docker-%=%)

test-docker: .venv/dev-installed
	PYTHON=$(BIN)/python $(BIN)/pytest tests/docker

bench-docker: .venv/dev-installed
	PYTHON=$(BIN)/python $(BIN)/python -m benchmarks.containers

# Packages in dist/, for hosts with this Python's release and this CPU type; see docs/reference/hosts.md.
deb rpm:
	@python=$$(PYTHON=$(if $(filter file,$(origin PYTHON)),,$(PYTHON)) sh packaging/find-python.sh) && $$python packaging/make_packages.py $@

# As root; see docs/reference/testing.md.
test-vm: .venv/dev-installed
	$(BIN)/pytest -v tests/vm

test-dist: .venv/dev-installed
	$(BIN)/pytest tests/packages

fuzz: .venv/dev-installed
	FUZZ_TIMES=200 $(BIN)/pytest tests/fuzz
	for seed in 1 2 3 4 5; do $(BIN)/pytest -m hypothesis --hypothesis-profile=any --hypothesis-seed=$$seed || exit; done

chaos: .venv/dev-installed
	$(BIN)/python -m tests.chaos $(ARGS)

soak: .venv/dev-installed
	SOAK_S=1800 $(BIN)/pytest tests/cluster/test_soak.py

BENCHMARKS := startup inputs history prolog lab recovery agent meters decision dimmer plan triage reports status calibrate metrics wrapper rpcs policies prioritizer replay twin web
bench: .venv/dev-installed
	@missed=; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py || missed="$$missed $$name"; done; \
	[ -z "$$missed" ] || { echo "missed a target:$$missed" >&2; exit 1; }

docs: .venv/installed
	$(BIN)/python docs/generate.py
	$(BIN)/python -m tests.surface

packages:
	@$(PACKAGES) $(OR_GO_ON)

test-packages:
	@$(PACKAGES) --tests

$(BIN)/python: | packages
	@$(or $(PYTHON),python3) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "slurm-power needs Python 3.11 or later; set PYTHON")'
	$(or $(PYTHON),python3) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python packages
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/dev-installed: pyproject.toml | test-packages $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed

.venv/torch-installed: .venv/dev-installed
	$(BIN)/pip install --quiet torch==2.13.0
	@touch $@

clean:
	rm -rf .venv dist
