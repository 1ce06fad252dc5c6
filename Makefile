PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --constraint constraints.txt --editable

# The tests start hundreds of processes, each of which would compile this project's modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest benchmark leaderboard

demo: .venv/.installed
	@echo "A short demo: 5,000 steps per task and 20 episodes per evaluation. Standard runs take 30,000 and 50."
	@$(BIN)/corl-bench sweep $(dir $(MAKEFILE_LIST))agents/examples/demo.toml --out runs/demo > /dev/null
	@$(BIN)/corl-bench leaderboard runs/demo

test: .venv/.installed-dev
	$(MAKE) --jobs 2 --no-print-directory lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

pytest:
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

leaderboard: .venv/.installed
	$(BIN)/corl-bench validate leaderboard/results
	$(BIN)/python -m leaderboard.pages

benchmark: .venv/.installed-peers
	$(BIN)/python benchmarks/race.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch .venv/.installed $@
