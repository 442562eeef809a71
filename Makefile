PYTHON ?= python3
BIN := .venv/bin
SELDOM_RUN := '/tests?/|/transformers/models/(?!auto|llama)|/ray/(rllib|data|serve|train|tune)/'

.PHONY: ablation test install shipped

ablation: install
	$(BIN)/python bench_schedule.py +exp=ablation

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# Remakes the lengths and predictors in lpp/data/bundled.
shipped: install
	$(BIN)/python train_predictor.py +exp=shipped

install: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -r requirements.txt -e .
	@# pip compiles on one core. A few packages hold files that do not compile, and are never run.
	@$(BIN)/python -m compileall -qq -j 0 -x $(SELDOM_RUN) .venv/lib > /dev/null 2>&1 || true
	touch $@
