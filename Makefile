PYTHON ?= python3
PY = .venv/bin/python

.PHONY: demo test lint bench gpu-check

demo: .venv/.base
	$(PY) train_sft.py --config configs/tiny.yaml
	$(PY) train_dpo.py --config configs/tiny.yaml
	$(PY) generate.py --top_p 0.9

test: .venv/.test
	$(PY) -m pytest $(ARGS)

lint: .venv/.test
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: .venv/.bench
	$(PY) -m bench --data "$(or $(DATA),$(error give DATA=folder, as docs/performance.md describes))" $(ARGS)

# It installs nothing, so it needs no network. Without .venv it takes the Python on the path.
gpu-check:
	$(or $(wildcard $(PY)),$(PYTHON)) -m bench.gpu_check $(ARGS)

# The scripts run from the checkout, so only the dependencies are kept.
.venv/.%: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "needs Python 3.11: make PYTHON=python3.11")'
	test -x $(PY) || $(PYTHON) -m venv .venv
	$(PY) -m pip install --quiet --constraint constraints.txt ".$(if $(filter base,$*),,[$*])"
	$(PY) -m pip uninstall --quiet --yes llamalet
	touch $@

.PRECIOUS: .venv/.%
