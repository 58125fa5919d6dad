# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ARGS ?=
PYTHON_NEXT ?= python3.13
VLLM ?= 0.35.0
VLLM_ASCEND ?= $(VLLM)rc1
VLLM_VENV ?= .venv-vllm-$(VLLM)
MOONCAKE ?= 0.3.13.post1
VLLM_BUILT := $(VLLM_VENV)/.vllm-$(VLLM)-ascend-$(VLLM_ASCEND)
VLLM_READY := $(VLLM_BUILT)-mooncake-$(MOONCAKE)
SGLANG ?= 0.5.23
SGLANG_VENV ?= .venv-sglang-$(SGLANG)
SGLANG_HOME := $(subst ~/,$(HOME)/,$(SGLANG_VENV))
# SGLang takes any SGL_ variable for an old name of its own, and would advise renaming this one.
unexport SGL_KERNEL_NPU
CLIENTS_VENV ?= .venv-clients
CLIENTS := tests/clients/requirements.txt

CHECK_PYTHON := $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	"sim-npu needs Python 3.11 or later. Try: make PYTHON=python3.11")'

# A worker that crashes or hangs ends the run, as its replacement would only meet the same test.
PARALLEL := -n 2 --dist loadfile --max-worker-restart=0

# The suites that start processes, run whole programs or draw many random cases.
SLOW := tests/test_docs.py tests/test_examples.py tests/test_pytest_plugin.py tests/bench \
	tests/verdict $(addprefix tests/cli/, test_script.py test_loopback.py test_stalls.py) \
	tests/cli/test_msprobe.py $(addprefix tests/probe/, test_questions.py test_script.py) \
	tests/test_packaging.py tests/parallel tests/testing/test_cases.py tests/ops/test_fuzz.py \
	$(addprefix tests/ops/, test_on_card.py test_card_steps.py attention/test_attention_on_card.py) \
	$(addprefix tests/kernels/attention/, test_backends.py test_accelerator_routes.py) \
	tests/serving/test_continuous_batching.py \
	$(addprefix tests/torch_backend/, \
		distributed test_compile.py test_mutations.py test_opcheck.py test_opinfo.py \
		test_processes.py ordering/test_many_programs.py test_sleep.py test_raw_copies.py \
		test_profiler.py test_pytorch_profilers.py test_gradients.py test_sparse_gradients.py \
		test_back_ends.py test_transfer_to_npu.py)

.PHONY: run test test-slow test-lowest test-next test-transfer test-vllm test-gpu vllm vllm-env lint docs bench clean
.PHONY: test-clients sglang sglang-env

run: $(VENV)/.installed
	$(BIN)/sim-npu run $(ARGS)

test: $(VENV)/.installed-test
	$(BIN)/pytest $(PARALLEL) $(SLOW:%=--ignore=%) $(ARGS)

test-slow: $(VENV)/.installed-test
	$(BIN)/pytest $(PARALLEL) $(SLOW) $(ARGS)

# A few tests on the lowest versions that setup.cfg declares. PyTorch is too large to fetch twice.
test-lowest: $(VENV)-lowest/.installed
	$(VENV)-lowest/bin/pytest tests/tensor tests/cli/test_sweep.py tests/serving/test_sizing.py \
		tests/kernels/core $(ARGS)

# What rests most on JAX once more, under its newest version, which needs a later Python.
test-next: $(VENV)-next/.installed
	$(VENV)-next/bin/pytest $(PARALLEL) tests/kernels tests/device \
		tests/test_forks.py $(ARGS)

test-gpu:
	@scripts/test_gpu.sh $(PYTHON) $(VENV)-gpu $(ARGS)

vllm-env: $(VLLM_READY)

# vLLM-Ascend writes a folder of its own wherever it is started.
vllm: $(VLLM_READY)
	cd $(VLLM_VENV) && bin/sim-npu exec $(CURDIR)/examples/vllm_generate.py $(ARGS)

# The script knows what is left to do, since make's own rules cannot have spaces in their paths.
sglang-env:
	@rm -f "$(SGLANG_HOME)/no-kernels.txt"
	@$(CHECK_PYTHON)
	@test -x "$(SGLANG_HOME)/bin/pip" || $(PYTHON) -m venv "$(SGLANG_HOME)"
	"$(SGLANG_HOME)/bin/python" scripts/sglang_env.py $(SGLANG) "$(SGL_KERNEL_NPU)"

sglang: sglang-env
	"$(SGLANG_HOME)/bin/sim-npu" exec examples/sglang_generate.py $(ARGS)

# Mooncake listens on every interface.
test-transfer: $(VLLM_READY)
	$(VLLM_VENV)/bin/sim-npu exec --loopback pytest --sim-npu tests/transfer $(ARGS)

test-vllm: $(VLLM_READY)
	$(VLLM_VENV)/bin/pytest tests/engine $(ARGS)

# PyTorch's rendezvous listens on every interface. SGLang's tests skip without its kernel package.
test-clients: $(CLIENTS_VENV)/.installed-clients
	$(MAKE) sglang-env SGL_KERNEL_NPU="$(SGL_KERNEL_NPU)" || test -f "$(SGLANG_HOME)/no-kernels.txt"
	SGLANG_VENV="$(SGLANG_HOME)" HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 GLOO_SOCKET_IFNAME=lo \
		$(CLIENTS_VENV)/bin/sim-npu exec --loopback pytest --sim-npu -ra tests/clients $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-test
	$(BIN)/sim-npu explain --markdown > docs/operators.md.new
	mv docs/operators.md.new docs/operators.md
	$(BIN)/python scripts/calls_page.py > docs/calls.md.new
	mv docs/calls.md.new docs/calls.md

bench: $(VENV)/.installed-test
	$(BIN)/sim-npu bench $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-next $(VENV)-lowest $(VENV)-gpu .venv-vllm-* build dist *.egg-info
	rm -rf $(CLIENTS_VENV) .venv-sglang-*

$(BIN)/python $(VLLM_VENV)/bin/python:
	@$(CHECK_PYTHON)
	$(PYTHON) -m venv $(@:%/bin/python=%)

$(VENV)/.installed: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-test: setup.cfg | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@ $(VENV)/.installed

$(VENV)-lowest/.installed: setup.cfg
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . pytest \
		$$(sed -n '/^install_requires/,/^$$/s/>=\([^,]*\).*/==\1/p' setup.cfg)
	touch $@

$(VENV)-next/.installed: setup.cfg
	$(PYTHON_NEXT) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . 'jax==0.11.*' pytest pytest-xdist
	touch $@

# DeepSpeed comes as source, and would otherwise look for an accelerator to compile for.
$(CLIENTS_VENV)/.installed-clients: setup.cfg $(CLIENTS)
	$(PYTHON) -m venv $(@D)
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(@D)/bin/pip install --quiet --editable . -r $(CLIENTS)
	touch $@

$(VLLM_READY): $(VLLM_BUILT)
	$(@D)/bin/python scripts/mooncake_env.py $(MOONCAKE) $(VLLM_ASCEND)
	touch $@

$(VLLM_BUILT): | $(VLLM_VENV)/bin/python
	rm -f $(@D)/.vllm-*
	$(@D)/bin/python scripts/vllm_env.py $(VLLM) $(VLLM_ASCEND)
	touch $@
