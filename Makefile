PYTHON ?= python3
BIN := .venv/bin
# TransformerLens 3 goes in a folder of its own, to be put in front of version 4 on the path.
HOOKED := .venv/hooked-transformer
# These test files reach a model only through code that the others run on both hosts.
HOST_FREE := codec extensions naming/test_glossing.py data/test_inputs.py paper/test_instruments.py \
	model/test_kernels.py test_manual.py display/test_pictures.py studies

.PHONY: demo test test-bridge test-gpt2 test-hooked test-manual check docs install

demo: install
	$(BIN)/babel-lens demo

# Longest first, to keep two cores busy to the end.
test: $(HOOKED)/.done
	OMP_NUM_THREADS=1 $(MAKE) -j2 --output-sync test-bridge test-gpt2 test-hooked test-manual check docs

test-bridge:
	$(BIN)/pytest -q -m "not gpt2" --ignore tests/test_manual.py

test-gpt2:
	$(BIN)/pytest -q -p no:cacheprovider -m gpt2 --ignore tests/test_manual.py

test-manual:
	$(BIN)/pytest -q -p no:cacheprovider tests/test_manual.py

test-hooked:
	PYTHONPATH=$(HOOKED) $(BIN)/pytest -q -o cache_dir=$(HOOKED)/.pytest_cache \
		$(HOST_FREE:%=--ignore tests/%)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

# The API reference. It opens at build/api/index.html.
docs: install
	$(BIN)/python docs/api.py build/api

install: .venv/.done

# On Linux, PyPI's torch brings gigabytes of CUDA, so a CPU build is tried first.
.venv/.done: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-deps --retries 0 --timeout 20 $$(grep ^torch== requirements-dev.txt) \
		--index-url https://download.pytorch.org/whl/cpu || echo "No CPU build found; using PyPI's."
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

$(HOOKED)/.done: .venv/.done
	$(BIN)/pip install -q --upgrade --no-deps --target $(HOOKED) transformer-lens==3.9.0 better-abc==0.0.3
	touch $@
