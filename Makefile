BIN = .venv/bin
# uv finds or downloads the Python of .python-version, whatever `python3` is.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL = $(UV) pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt \
	--editable
REQUIREMENTS = setup.cfg pyproject.toml constraints.txt .venv/python-installed

.PHONY: install demo test test-slow lint docs check-gpu upgrade

install: .venv/all-installed

demo: .venv/demo-installed
	$(BIN)/python train.py experiments/demo.py

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

test-slow: install
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/mkdocs build --quiet

check-gpu: .venv/benchmarks-installed
	$(BIN)/python -m benchmarks.check_gpu

upgrade: | $(UV)
	$(UV) pip compile setup.cfg --all-extras --universal --python-version $$(cat .python-version) \
		--upgrade --no-header --no-annotate --quiet --output-file constraints.txt

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/python-installed: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed --python $$(cat .python-version) .venv
	touch $@

.venv/demo-installed: $(REQUIREMENTS)
	$(INSTALL) .
	touch $@

.venv/all-installed: $(REQUIREMENTS)
	$(INSTALL) ".[all,dev]"
	touch $@

.venv/benchmarks-installed: .venv/all-installed
	$(INSTALL) ".[benchmarks]"
	touch $@
