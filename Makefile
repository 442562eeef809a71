PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
CHOSEN := not slow
SELDOM_RUN := '/tests?/|/transformers/models/(?!auto|llama)|/ray/(rllib|data|serve|train|tune)/'

.PHONY: ablation test test-all lint pytest install shipped

ablation: install
	$(BIN)/python bench_schedule.py +exp=ablation

# Side by side, since mypy takes only one core.
test: install
	$(MAKE) -j 2 lint pytest CHOSEN="$(CHOSEN)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: install
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder -m "$(CHOSEN)"

# Adds the tests that run whole experiments, which take as long as all the others.
test-all: CHOSEN :=
test-all: test

# Remakes the lengths and predictors in lpp/data/bundled.
shipped: install
	$(BIN)/python train_predictor.py +exp=shipped

install: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@# uv installs torch's gigabytes in a third of pip's time.
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python -r requirements.txt -e .
	@# A few packages hold files that do not compile, and are never run.
	@$(BIN)/python -m compileall -qq -j 0 -x $(SELDOM_RUN) .venv/lib > /dev/null 2>&1 || true
	touch $@
