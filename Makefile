# Each target installs what it needs: into the active conda environment (other than base), or else into .venv.
#
#   make experiment-interconnect ARGS="--blocks 4"   any design in experiments/, with any option of `factorbench run`
#   make setup CUDA=12.6|13|cpu                      install everything now, so that no later target needs the network
#   make test                                        ruff, mypy and pytest
#   make test-gpu                                    the tests that need an NVIDIA GPU

PYTHON ?= python3
ifneq ($(filter-out base,$(CONDA_DEFAULT_ENV)),)
ENVIRONMENT ?= $(CONDA_PREFIX)
else
ENVIRONMENT ?= .venv
endif
BIN = $(ENVIRONMENT)/bin
# Many clusters export CUDA as a path, so only a value on make's command line counts.
INSTALL = $(PYTHON) scripts/install.py "$(ENVIRONMENT)" $(if $(filter command line,$(origin CUDA)),--cuda "$(CUDA)")

.PHONY: help setup test test-gpu FORCE
.NOTPARALLEL:

help:
	@sed -n '/^$$/q; s/^# \{0,1\}//p' Makefile

setup:
	@$(INSTALL) --everything

experiment-%: FORCE
	@$(INSTALL) --design $* $(ARGS)
	@"$(BIN)/factorbench" run $* $(ARGS)

test:
	@$(INSTALL) --everything
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" -p factorbench
	"$(BIN)/mypy" scripts benchmarks
	"$(BIN)/pytest" $(ARGS)

test-gpu:
	@$(INSTALL) --everything
	"$(BIN)/pytest" -m gpu $(ARGS)
