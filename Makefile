PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TRIAL := $(BIN)/python -P -m gatewright.accel.worker.trial
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
# The tests start hundreds of Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-slow lint docs fpga-report clean

setup: $(VENV)/has-device

demo: setup
	$(BIN)/gatewright demo

test: setup $(VENV)/has-test
	$(PYTEST) -m "not slow"

# Wide sweeps, full-size networks, the browser, and the slower failure drills.
test-slow: setup $(VENV)/has-test
	$(PYTEST) -m slow

# mypy finds the four folders under their installed name through this link.
lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/mypy-path && ln -sfn ../.. $(VENV)/mypy-path/gatewright
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/has-docs
	$(BIN)/mkdocs build --strict

# Simulates, synthesises and routes both cores. .ci/fpga-setup installs the tools.
fpga-report: $(VENV)/has-test
	mkdir -p build
	PATH="$$PATH:/opt/gatewright-yosys/bin" $(BIN)/gatewright fpga report --route \
		--out build/fpga-report.html --overwrite --json >build/fpga-report.json

clean:
	rm -rf $(VENV) build dist gatewright-demo

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/has-device: $(VENV)/installed
	@$(TRIAL) gpu >/dev/null 2>&1 || $(TRIAL) cpu >/dev/null 2>&1 || { \
		echo "No OpenCL device works here. Installing Intel's CPU runtime for OpenCL from PyPI:"; \
		echo "about 270 MB, closed source, under Intel's own licence."; \
		$(INSTALL) --editable ".[cpu]" && $(TRIAL) cpu; } || { \
		echo "Still no OpenCL device. Install PoCL, or your GPU's OpenCL driver."; exit 1; }
	touch $@

# has-test, has-lint, has-docs, has-cpu and has-benchmark install the extra of that name.
$(VENV)/has-%: $(VENV)/installed
	$(INSTALL) --editable ".[$*]"
	touch $@
