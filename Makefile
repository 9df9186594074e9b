PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test test-long lint test-services test-cluster test-agents test-vllm test-vllm-oldest test-floors test-install chaos mutants

demo: .venv/.weir
	$(BIN)/weir demo

test: .venv/.test
	$(BIN)/pytest -q -n 2 --dist loadfile

test-long: .venv/.test
	$(BIN)/pytest -q -m long

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/structure.py weir gateway loadtest benchmarks

# Needs redis-server, prometheus, promtool, helm, docker-compose and chromium on PATH; .ci/run installs them.
test-services: .venv/.dev
	$(BIN)/pytest -q -m "services and not vllm"

# Needs etcd, kube-apiserver, kube-controller-manager, helm, redis-server and unshare on PATH, and Linux.
test-cluster: .venv/.test
	$(BIN)/pytest -q -m cluster tests/cluster

# Installs Claude Code and Codex (750 MB). HOLD_S=120 holds their first turns for that long.
test-agents: .venv/.test .venv-agents/.installed
	$(BIN)/pytest -q -m agents tests/agents

# Installs the newest supported vLLM for the CPU (2.1 GB) and downloads a 135M model. Needs chromium on PATH.
test-vllm: .venv/.dev .venv-vllm/.installed
	$(BIN)/pytest -q -m vllm

# The oldest supported vLLM: the tests that share one pair of servers.
test-vllm-oldest: ARGS = tests/vllm tests/tune \
	-k 'not (data_parallel or each_rank or test_replay.py or test_resume.py or test_up.py)'
test-vllm-oldest: .venv/.dev .venv-vllm-oldest/.installed
	WEIR_VLLM_VENV=.venv-vllm-oldest $(BIN)/pytest -q -m vllm $(ARGS)

# Needs redis-server on PATH.
test-floors:
	PYTHON=$(PYTHON) .ci/floors

test-install: .venv/.dev
	PYTHON=$(CURDIR)/$(BIN)/python .ci/installs

chaos: .venv/.test
	$(BIN)/python -m benchmarks.chaos

mutants: .venv/.dev
	$(BIN)/python -m benchmarks.mutants $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.weir: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.test .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@ .venv/.weir

.venv-vllm/.installed: tests/vllm/install.sh
	tests/vllm/install.sh .venv-vllm
	@touch $@

.venv-vllm-oldest/.installed: tests/vllm/install.sh
	tests/vllm/install.sh .venv-vllm-oldest 0.26.0
	@touch $@

.venv-agents/.installed: tests/agents/requirements.txt | $(BIN)/python
	$(BIN)/pip install -q --no-deps --upgrade --target .venv-agents -r $<
	@touch $@
