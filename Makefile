PYTHON ?= python3
VENV ?= .venv
# More requirements for the test environment, such as anthropic==1.17.0.
PINS ?=
EXTRAS ?= test,lint
PYTEST_ARGS ?=

# uv installs everything else, and gets an environment of its own, so Python and make are all that is needed.
UV = .venv-uv/bin/uv
# The tests start many processes, and without bytecode each would compile the SDK again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint generate bench soak

demo: .venv-demo/installed
	.venv-demo/bin/otel-claude demo

test: $(VENV)/installed
	$(VENV)/bin/pytest -n auto --dist worksteal -m "not slow" $(PYTEST_ARGS)

test-all: $(VENV)/installed
	$(VENV)/bin/pytest -n auto --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

generate: $(VENV)/installed
	$(VENV)/bin/python -m dashboards
	$(VENV)/bin/python docs/generate.py

bench: .venv-peers/installed .venv-frameworks/installed .venv-proxy/installed
	.venv-peers/bin/python -m benchmarks.overhead
	.venv-peers/bin/python -m benchmarks.caps
	.venv-peers/bin/python -m benchmarks.clients
	.venv-frameworks/bin/python -m benchmarks.frameworks
	.venv-peers/bin/python -m benchmarks.redis_rate
	.venv-peers/bin/python -m benchmarks.scale
	.venv-peers/bin/python -m benchmarks.memory
	.venv-peers/bin/python -m benchmarks.report
	.venv-peers/bin/python -m benchmarks.history
	.venv-peers/bin/python -m benchmarks.top
	.venv-peers/bin/python -m benchmarks.panels
	.venv-peers/bin/python -m benchmarks.gateway $(CURDIR)/.venv-proxy/bin/litellm
	.venv-peers/bin/python -m benchmarks.holds

soak: $(VENV)/installed
	SOAK_SECONDS=180 $(VENV)/bin/pytest -s --timeout 600 tests/engine/test_abuse.py

.venv-demo/installed: REQUIREMENTS = -e .
.venv-peers/installed: REQUIREMENTS = -e ".[test,peers,bench]"
.venv-frameworks/installed: REQUIREMENTS = -e ".[test,bench-frameworks]"
.venv-proxy/installed: REQUIREMENTS = "litellm[proxy]"
REQUIREMENTS = -e ".[$(EXTRAS)]" $(PINS)

%/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $*
	$(UV) pip install --quiet --python $*/bin/python $(REQUIREMENTS)
	touch $@

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
