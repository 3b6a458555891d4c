# Each target sets up the virtual environment that it needs.
# Python 3.11 or newer.
PYTHON ?= python3
# The torch to install. The default keeps the first set-up to a known release; try TORCH=torch for the newest.
TORCH ?= torch==2.13.0
PYTEST = .venv-test/bin/python -m pytest

.PHONY: quickstart test test-slow test-gpu soak lint docs

quickstart: .venv/.ready
	.venv/bin/cosmos fit --config configs/quickstart.yaml $(ARGS)

test: .venv-test/.ready
	$(PYTEST) -n 2 --dist loadfile -m "not slow" $(ARGS)

test-slow: .venv-test/.ready
	$(PYTEST) -n 2 --dist loadfile -m slow $(ARGS)

test-gpu: .venv-test/.ready
	$(PYTEST) -m gpu $(ARGS)

soak: .venv-test/.ready
	.venv-test/bin/python -m benchmarks.soak $(ARGS)

lint: .venv-test/.ready
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports

docs: .venv-test/.ready
	.venv-test/bin/python -m docs.generate_api

.venv-test/.ready: EXTRAS = [dev]
# openpi-client pins NumPy 1 and works with 2, so it is installed without its pins.
.venv-test/.ready: UNPINNED = openpi-client==0.1.2
.venv/.ready .venv-test/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "$(TORCH)" --editable ".$(EXTRAS)"
	$(if $(UNPINNED),$(@D)/bin/python -m pip install --quiet --no-deps $(UNPINNED))
	touch $@
