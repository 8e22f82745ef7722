# Every target but `gpu` sets up what it needs, in .venv. Only Python 3.11 or newer is required.
PYTHON ?= python3
# Unlike a shell, make has no search path of its own in an empty environment.
export PATH ?= /usr/local/bin:/usr/bin:/bin
BIN := .venv/bin
INSTALLED := .venv/installed
INTERPRETED := .venv/interpreted/installed
# No more than two at a time, since many tests start ranks of their own.
PYTEST_FLAGS := --numprocesses 2 --dist worksteal
# Or the two workers' threads spin on each other's cores.
ONE_THREAD := OMP_NUM_THREADS=1
TORCH_VERSIONS ?= 2.9.1 2.11.0 2.13.0 newest

.PHONY: demo test test-slow mutation test-versions lint docs benchmark gpu gpu-simulated gpu-coverage

demo: $(INSTALLED)
	$(BIN)/truemesh train

test: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest $(PYTEST_FLAGS)

test-slow: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/pytest $(PYTEST_FLAGS) -m slow
	$(BIN)/pytest tests/gpu --simulated -m slow

mutation: $(INSTALLED)
	$(ONE_THREAD) $(BIN)/python -m tests.check.mutation

# Goes on after a version that fails. Each has an environment of its own in .venvs, of up to 8 GB.
# The newest may be past the declared range, which is how that range is raised.
test-versions:
	$(MAKE) --keep-going $(TORCH_VERSIONS:%=test-torch-%)

# Each torch for GPUs names its own triton.
test-torch-%:
	$(PYTHON) -m venv .venvs/$*
	grep -Ev '^(torch|triton)==' constraints.txt > .venvs/$*/constraints.txt
	.venvs/$*/bin/pip install --quiet --constraint .venvs/$*/constraints.txt \
		--upgrade '$(if $(filter newest,$*),torch,torch==$*)' --editable '.[dev]'
	$(if $(filter newest,$*),.venvs/$*/bin/pip install --quiet --upgrade torch)
	@.venvs/$*/bin/python -c 'import torch; print("torch", torch.__version__)'
	$(ONE_THREAD) .venvs/$*/bin/pytest $(PYTEST_FLAGS)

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
	$(BIN)/python benchmarks/frozen.py
	$(BIN)/python benchmarks/context.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/corpus_size.py
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/python benchmarks/chats.py
	$(BIN)/python benchmarks/plan.py
	$(BIN)/python benchmarks/sampling.py
	$(BIN)/python benchmarks/post_training.py
	$(BIN)/python benchmarks/muon.py
	$(BIN)/python benchmarks/reproducible.py

# In the environment at hand, since a machine with a GPU has its own torch and may be offline.
gpu:
	$(PYTHON) benchmarks/gpu.py

gpu-simulated: $(INTERPRETED)
	$(BIN)/python benchmarks/gpu.py --simulated --minutes 20

# Of one process, so the tests of several ranks count for nothing.
gpu-coverage: $(INSTALLED)
	$(BIN)/coverage run --source truemesh --module pytest tests/gpu --simulated --ignore tests/gpu/test_interpreted.py
	$(BIN)/coverage report --show-missing --skip-covered

# Out of sight of the other tests, in which transformers would take to fla.
$(INTERPRETED): $(INSTALLED)
	$(BIN)/pip install --constraint constraints.txt --no-deps --upgrade --target $(@D) triton fla-core einops
	touch $@

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "truemesh needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
