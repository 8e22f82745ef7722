# Every target sets up what it needs, in .venv. Only Python 3.11 or newer is required.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# No more than two at a time, since many tests start ranks of their own.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test test-slow lint docs benchmark gpu

demo: $(INSTALLED)
	$(BIN)/truemesh train

test: $(INSTALLED)
	$(PYTEST)

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/write_recipe_page.py

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/step.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/audit.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/context.py
	$(BIN)/python benchmarks/data.py

gpu: $(INSTALLED)
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
	$(BIN)/pip install --constraint constraints.txt --editable '.[fla]'
	$(BIN)/pytest -m gpu; tests=$$?; $(BIN)/python benchmarks/step.py && exit $$tests

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "truemesh needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
