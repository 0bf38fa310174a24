PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLUGINS := $(dir $(wildcard plugins/*/pyproject.toml))
# uv finds or downloads the interpreter of .python-version. Without a uv on the PATH, one is installed in .uv.
LOCAL_UV := .uv/bin/uv
UV ?= $(if $(shell command -v uv),uv,$(LOCAL_UV))

# One process for each core is faster than one process with all threads. Subprocesses reuse the bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-fast record-results lint docs

demo: $(VENV)/.installed
	$(BIN)/rslossbench run --loss ce,ca --model unet

test: $(VENV)/.installed-dev
	$(PYTEST)

test-fast: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow"

record-results: $(VENV)/.installed-dev
	RECORD_RESULTS=1 $(BIN)/pytest tests/integration/test_result_versions.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# From another directory, since here pyenv would follow .python-version to an interpreter that may be missing.
$(LOCAL_UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv

$(VENV)/.created: .python-version | $(filter $(LOCAL_UV),$(UV))
	$(UV) venv --clear --seed $(VENV)
	touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.created | $(filter $(LOCAL_UV),$(UV))
	$(UV) pip install --python $(VENV) --compile-bytecode -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(addsuffix pyproject.toml,$(PLUGINS)) $(VENV)/.created | $(filter $(LOCAL_UV),$(UV))
	$(UV) pip install --python $(VENV) --compile-bytecode -e '.[dev]' $(addprefix -e ./,$(PLUGINS))
	touch $@ $(VENV)/.installed
