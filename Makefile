# Each target installs what it needs: Python packages in .venv, and programs from conda-forge in .tools.
PROGRAMS = redis-server postgresql pgvector buf grpcurl nodejs=26 docker-compose kubernetes-helm
BENCHMARKS ?= rounds scale changes screening transports startup throughput isolation solvers embedding

# uv finds or downloads the Python of .python-version. If uv is not on PATH, it is installed in .venv-uv.
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)

export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/bin
# uv installs no bytecode, so without a cache each server would compile its libraries again.
unexport PYTHONDONTWRITEBYTECODE
PROTOC = .venv/bin/python -m grpc_tools.protoc -Iprotos relfeed/v1/relfeed.proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)
INSTALL_IN = $(if $(shell command -v micromamba),\
	micromamba create --quiet --yes --override-channels --channel conda-forge --prefix,\
	.venv/bin/python tests/install_programs.py)

.PHONY: demo test lint bench stubs pins chromium wordnet

demo: .venv/server
	@.venv/bin/relfeed demo

test: lint chromium tests/node/node_modules
	.venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/everything .tools/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports
	.tools/bin/buf lint
	rm -rf .venv/stubs && mkdir .venv/stubs && $(call PROTOC,.venv/stubs)
	diff -r -x __init__.py -x __pycache__ .venv/stubs/relfeed/v1 client/relfeed/v1

bench: .venv/everything .tools/installed wordnet
	for name in $(BENCHMARKS); do .venv/bin/python -m tests.benchmarks.$$name || status=1; done; exit $$status

stubs: .venv/everything
	$(call PROTOC,client)

pins: | $(UV)
	$(UV) pip compile --quiet --no-annotate --no-header --universal --upgrade pyproject.toml --all-extras --group dev \
		--output-file requirements.txt
	$(UV) pip compile --quiet --no-annotate --no-header pyproject.toml --extra runtime --constraint requirements.txt \
		--upgrade --output-file deploy/requirements.txt

.venv-uv/bin/uv:
	python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/server: pyproject.toml requirements.txt .venv/pyvenv.cfg | $(UV)
	@echo "Installing relfeed in .venv, once"
	$(UV) pip install --quiet --python .venv --constraint requirements.txt --editable ".[server]"
	@touch $@

.venv/everything: pyproject.toml requirements.txt .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --quiet --python .venv --requirement requirements.txt --editable .
	@touch $@

.tools/installed: Makefile | .venv/everything
	rm -rf .tools
	$(INSTALL_IN) ./.tools $(PROGRAMS)
	$(INSTALL_IN) ./.tools/valkey valkey-server  # apart, since it would replace redis-server
	ln -s ../valkey/bin/valkey-server .tools/bin
	@touch $@

tests/node/node_modules: tests/node/package.json | .tools/installed
	cd tests/node && npm install --silent --no-package-lock
	@touch $@

chromium wordnet: SUDO = $(if $(filter 0,$(shell id -u)),,sudo)
chromium:
	@command -v chromium >/dev/null || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq chromium; } \
		|| { echo "The browser test needs chromium on PATH"; exit 1; }

wordnet:
	@test -e /usr/share/wordnet/data.noun || { $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq wordnet-base; } \
		|| { echo "The benchmarks need Debian's wordnet-base"; exit 1; }
