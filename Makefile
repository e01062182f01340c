PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# mypy and protoc need to see the folders under the name that they install as.
SOURCES := $(VENV)/sources
PACKAGES := common server client lab report api cli
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-slow lint proto

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt byzfl sacroml  # peers, for tests
	mkdir -p $(SOURCES) && ln -sfn "$(CURDIR)" $(SOURCES)/fedsieve
	touch $@

demo: install
	$(BIN)/fedsieve demo

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(SOURCES) && MYPYPATH=. ../bin/mypy --config-file fedsieve/pyproject.toml $(PACKAGES:%=-p fedsieve.%)
	$(BIN)/lint-imports

proto: install
	$(BIN)/python -m grpc_tools.protoc -I $(SOURCES) --python_out=$(SOURCES) --pyi_out=$(SOURCES) \
		fedsieve/common/transport/grid.proto
