PYTHON ?= python3
BIN := .venv/bin
QUICK := tests/models tests/data tests/evaluation tests/viz tests/plugin/test_extending.py \
	tests/engine/test_training.py tests/engine/test_resume.py tests/engine/test_rolling_store.py \
	tests/migrations/test_released.py tests/migrations/test_released_v2.py tests/cli/test_commands.py

.PHONY: install demo test test-quick lint

install: .venv/installed

demo: install
	$(BIN)/cmtmae demo

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-quick: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile -k 'not compile' $(QUICK)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.py | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: setup.py | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
