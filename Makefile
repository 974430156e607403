PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo
# `make compat` keeps one environment here for each release of PyTorch.
COMPAT_ENVS ?= .venv-compat
COMPAT_RELEASES ?= 2.6 2.8 2.11 2.14
COMPAT_TESTS = tests/compat tests/test_torch_private.py tests/test_transformers_private.py tests/test_idioms.py \
	tests/torch/test_free_sizes.py tests/torch/distributed \
	tests/torch/steps/test_steps.py::test_a_checkpoint_that_is_loaded_in_the_trace_counts
RUN = $(VENV)/bin/python
# oneDNN's scratch memory depends on the threads and the processor.
export OMP_NUM_THREADS = 1
export ONEDNN_MAX_CPU_ISA = AVX2

.PHONY: demo test lint conformance sparse programs mutation zoo parity accuracy compiled measuring bench running pretrained
.PHONY: inferred npbench array-api published independence image-sizes chunks timings dry-runs zero compat
.PHONY: onnx onnx-models onnx-published
.PHONY: compiled-runs cuda serving serving-kernels

$(DEMO_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@

# conda-forge's CPU builds are much smaller than PyPI's. It has none of 2.11, which pip then installs.
CONDA_2.6 = python=3.12 pytorch-cpu=2.6
CONDA_2.8 = python=3.12 pytorch-cpu=2.8
CONDA_2.11 = python=3.12
CONDA_2.14 = python=3.13 pytorch-cpu=2.14

$(COMPAT_ENVS)/%/bin/python:
	micromamba create --yes --quiet --prefix $(abspath $(COMPAT_ENVS)/$*) --channel conda-forge pip $(CONDA_$*)

$(COMPAT_ENVS)/%/installed: pyproject.toml tests/compat/torch-%.txt | $(COMPAT_ENVS)/%/bin/python
	$(COMPAT_ENVS)/$*/bin/python -m pip install --quiet --editable . accelerate einops hypothesis pytest \
		--requirement tests/compat/torch-$*.txt
	touch $@

.PRECIOUS: $(COMPAT_ENVS)/%/bin/python $(COMPAT_ENVS)/%/installed

demo: $(DEMO_VENV)/installed
	$(DEMO_VENV)/bin/python examples/transformer.py

test: $(VENV)/installed
	$(RUN) -m pytest -n 2 -p tests.every_rule

compat: $(COMPAT_RELEASES:%=compat-%)

compat-%: $(COMPAT_ENVS)/%/installed
	PYTHONPATH=$(CURDIR) $(COMPAT_ENVS)/$*/bin/python -m pytest $(COMPAT_TESTS) $(ARGS)

lint: $(VENV)/installed
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy metatensor rules

conformance: $(VENV)/installed
	$(RUN) -m tests.conformance --jobs 2 $(ARGS)

sparse: $(VENV)/installed
	$(RUN) -m tests.conformance.sparse $(ARGS)

programs: $(VENV)/installed
	$(RUN) -m tests.random_programs $(ARGS)

mutation: $(VENV)/installed
	$(RUN) -m benchmarks.mutation $(ARGS)

zoo: $(VENV)/installed
	$(RUN) -m benchmarks.zoo $(ARGS)

parity: $(VENV)/installed
	$(RUN) -m benchmarks.parity $(ARGS)

inferred: $(VENV)/installed
	$(RUN) -m benchmarks.inferred_inputs $(ARGS)

accuracy: $(VENV)/installed
	$(RUN) -m benchmarks.accuracy $(ARGS)

compiled: $(VENV)/installed
	$(RUN) -m benchmarks.compiled $(ARGS)

cuda: $(VENV)/installed
	$(RUN) -m benchmarks.cuda $(ARGS)

measuring: $(VENV)/installed
	env -u ONEDNN_MAX_CPU_ISA $(RUN) -m benchmarks.measuring $(ARGS)

bench: $(VENV)/installed
	$(RUN) -m benchmarks.tracing $(ARGS)
	$(RUN) -m benchmarks.core
	$(RUN) -m benchmarks.running
	$(RUN) -m benchmarks.waiting

running: $(VENV)/installed
	$(RUN) -m benchmarks.running $(ARGS)

pretrained: $(VENV)/installed $(DEMO_VENV)/installed
	$(RUN) -m benchmarks.pretrained $(DEMO_VENV)/bin/python

npbench: $(VENV)/installed
	$(RUN) -m benchmarks.npbench $(ARGS)

array-api: $(VENV)/installed
	$(RUN) -m benchmarks.array_api $(ARGS)

published: $(VENV)/installed
	$(RUN) -m benchmarks.published $(ARGS)

compiled-runs: $(VENV)/installed
	$(RUN) -m benchmarks.compiled_runs $(ARGS)

independence: $(VENV)/installed
	$(RUN) -m benchmarks.independence $(ARGS)

image-sizes: $(VENV)/installed
	$(RUN) -m benchmarks.image_sizes $(ARGS)

chunks: $(VENV)/installed
	$(RUN) -m benchmarks.chunks $(ARGS)

timings: $(VENV)/installed
	$(RUN) -m benchmarks.timings $(ARGS)

serving: $(VENV)/installed
	$(RUN) -m benchmarks.serving $(ARGS)

serving-kernels: $(VENV)/installed
	$(RUN) -m benchmarks.serving_kernels $(ARGS)

dry-runs: $(VENV)/installed
	$(RUN) -m benchmarks.dry_run $(ARGS)

zero: $(VENV)/installed
	$(RUN) -m benchmarks.zero $(ARGS)

onnx: $(VENV)/installed
	$(RUN) -m benchmarks.onnx.cases $(ARGS)

# The export needs timm and onnxscript as well.
ONNX_EXPORTS ?= build/onnx
onnx-models: $(VENV)/installed
	$(RUN) -m benchmarks.onnx.export $(ONNX_EXPORTS)
	$(RUN) -m benchmarks.onnx.models $(ONNX_EXPORTS) $(ARGS)

onnx-published: $(VENV)/installed
	$(RUN) -m benchmarks.onnx.published $(ARGS)
	$(RUN) -m benchmarks.onnx.speed $(ARGS)
