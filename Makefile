PYTHON ?= python3
BIN := .venv/bin
TOOLS := .cache/tools
UV := $(TOOLS)/bin/uv
PYTHON_VERSION := $(shell cat .python-version)
COMPILE := $(UV) pip compile -q --python $(BIN)/python --universal --no-header --no-annotate

.PHONY: demo test test-quick test-model lint benchmark pins

demo: .venv/installed
	$(BIN)/eval-pipeline demo

test: .venv/installed-dev
	$(BIN)/pytest -q -n 3 --dist loadgroup

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 -m quick

test-model: .venv/installed-dev
	$(BIN)/pytest -q -m real_model

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.peers

pins: .venv/python-$(PYTHON_VERSION)
	$(COMPILE) --upgrade --all-extras pyproject.toml -o requirements-dev.txt
	$(COMPILE) -c requirements-dev.txt \
		$(foreach extra,providers local langfuse mlflow,--extra $(extra)) \
		pyproject.toml -o requirements.txt

# Outside the project, because pyenv's python3 fails here if it lacks the .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/$(TOOLS)"
	$(TOOLS)/bin/python -m pip install -q uv

# Use an installed Python of that version, or else fetch conda-forge's into .cache.
.venv/python-$(PYTHON_VERSION): | $(UV)
	python=$$($(UV) python find -q --system $(PYTHON_VERSION) 2>/dev/null) || { \
		$(UV) pip install -q --python $(TOOLS)/bin/python py-rattler && \
		python=$$($(TOOLS)/bin/python scripts/fetch_python.py $(PYTHON_VERSION) .cache/python); \
	} && $(UV) venv -q --clear --python "$$python" .venv
	touch $@

.venv/installed: requirements.txt
.venv/installed-dev: requirements-dev.txt
.venv/installed .venv/installed-dev: pyproject.toml .venv/python-$(PYTHON_VERSION) | $(UV)
	$(UV) pip install -q --compile-bytecode --python $(BIN)/python -r $(filter %.txt,$^) -e .
	$(BIN)/python -m compileall -q eval_pipeline
	touch $@
