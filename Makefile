PYTHON ?= python$(shell cat .python-version)
DATA ?= data
BIN := .venv/bin
PINNED := install --quiet --disable-pip-version-check --constraint constraints.txt

# The file name identifies the interpreter, so that another one rebuilds the environment.
READY := ready-$(shell $(PYTHON) -c 'import sys, zlib; print(zlib.crc32((sys.base_prefix + sys.version).encode()))')

.PHONY: demo test test-sparse test-wheel test-gpu docs dist

demo: .venv/$(READY)
	$(BIN)/python examples/demo.py

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# Builds the manual, and runs the code in it and in the docstrings.
docs: .venv/$(READY)
	$(BIN)/sphinx-build -W -q -b html docs docs/_build/html
	$(BIN)/sphinx-build -W -q -b doctest docs docs/_build/doctest

test-sparse: .venv-sparse/compiled
	.venv-sparse/bin/python -c 'import torch_geometric.typing as t; assert t.WITH_TORCH_SPARSE'
	.venv-sparse/bin/pytest -q

dist: .venv/$(READY)
	$(BIN)/python -m build

# Installs the wheel with its declared dependencies, unpinned, outside the clone.
# With Cora in $(DATA)/Planetoid, it also runs the README's code.
test-wheel: .venv/$(READY)
	set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT; \
	$(BIN)/python -m build --wheel --outdir "$$directory"; \
	if [ -d "$(DATA)/Planetoid" ]; then cp -r "$(DATA)/Planetoid" "$$directory/data"; fi; \
	sed -n '/^```python/,/^```/p' README.md | grep -v '^```' > "$$directory/readme.py"; \
	cp examples/demo.py "$$directory"; $(PYTHON) -m venv "$$directory/env"; \
	cd "$$directory"; chmod -R u+w .; env/bin/pip install --quiet *.whl; \
	env/bin/python demo.py; if [ -d data ]; then env/bin/python readme.py; fi

test-gpu: .venv/$(READY)
	$(BIN)/python -c 'import torch; print(torch.cuda.get_device_name())'
	$(BIN)/pytest -q tests --device cuda
	$(BIN)/python benchmarks/speed.py --root "$(DATA)" --device cuda

.venv/$(READY) .venv-sparse/$(READY): pyproject.toml constraints.txt
	test -e $@ || $(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip $(PINNED) --editable '.[dev]'
	touch $@

# torch-sparse has no wheels, and compiles against the installed torch.
.venv-sparse/compiled: .venv-sparse/$(READY)
	$(@D)/bin/pip $(PINNED) ninja setuptools wheel
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" FORCE_ONLY_CPU=1 \
		pip $(PINNED) --no-build-isolation torch-scatter torch-sparse
	touch $@
