PYTHON ?= python3
BIN := .venv/bin
GPU_TESTS := tests/ops tests/memory tests/recompute tests/rewrite \
	$(addprefix tests/faults/,test_faults.py test_no_false_alarm.py test_cases_on_cuda.py)

# These fork or search all objects, which is quick only in a process that has imported little.
FORKING_TESTS := tests/autofix tests/cli tests/memory tests/observe

# The tests need nbgrader, and `make lab` shares their environment, but not nbgrader's menus.
define HIDE_NBGRADER
$(BIN)/jupyter labextension disable --level=sys_prefix @jupyter/nbgrader @jupyter-notebook/lab-extension
$(BIN)/jupyter server extension disable --sys-prefix \
	$(addprefix nbgrader.server_extensions.,formgrader validate_assignment assignment_list course_list)
endef

.PHONY: lab test lint notebooks site gpu binder pythons

lab: .venv/has-lab
	JUPYTER_CONFIG_PATH="$(CURDIR)/fusedlab/cli/jupyter" $(BIN)/jupyter lab notebooks/00_start_here.ipynb $(LAB_FLAGS)

# Two workers share the cores, so their idle threads must sleep instead of spinning.
test: .venv/has-test
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal $(FORKING_TESTS)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist worksteal tests $(addprefix --ignore=,$(FORKING_TESTS))
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q --stand-in tests
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile --nbval notebooks

# Run it with nothing else running. LESSONS="08 11" stores only those.
notebooks: .venv/has-test
	$(BIN)/python tools/derive_puzzles.py
	$(BIN)/python tools/refresh_notebooks.py $(LESSONS)
	$(BIN)/python tools/draw_readme_picture.py

# From the stored outputs. REPOSITORY=https://github.com/OWNER/NAME adds Binder and Colab buttons.
site: .venv/has-site
	$(BIN)/sphinx-build -q -E -W --keep-going -c site -d build/doctrees \
		-D repository="$(REPOSITORY)" -D branch="$(or $(BRANCH),$(shell git branch --show-current))" . build/site

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds what Binder builds, and runs the lessons there. Jupyter's own files stay in that folder too.
binder: .conda/binder
	export REPO_DIR="$(CURDIR)" PATH="$(CURDIR)/$</bin:$$PATH" JUPYTER_CONFIG_DIR="$(CURDIR)/$</user" \
		JUPYTER_DATA_DIR="$(CURDIR)/$</user" && binder/postBuild && \
	binder/start python -m pytest -q --nbval notebooks

# All tests on each of the other Pythons, which takes too long for CI. `make python-3.13` is for one.
pythons: python-3.12 python-3.13 python-3.14

python-%:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.conda/$*" -c conda-forge python=$* pip
	.conda/$*/bin/python -m pip install -c constraints.txt -e '.[lab,test]'
	$(subst $(BIN),.conda/$*/bin,$(HIDE_NBGRADER))
	$(MAKE) test --old-file=.venv/has-test BIN=.conda/$*/bin

.conda/binder: binder/environment.yml
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --file $<
	touch $@

# Uses the machine's own Python, which needs torch with CUDA, Triton, Numba, pytest and hypothesis.
# The benchmark runs even when a test fails.
gpu:
	$(PYTHON) -m pytest -q -m gpu --huge $(GPU_TESTS); tests=$$?; \
	$(PYTHON) -m fusedlab bench --device cuda && exit $$tests

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("fusedlab needs Python 3.11 or newer: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[lab,$*]'
	$(if $(filter test,$*),$(HIDE_NBGRADER))
	touch $@
