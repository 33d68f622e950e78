# make dpo MODEL=zephyr HW=a100_40g [GPUS=4] [METHOD=qlora] [DATA=name-or-path] [OUT=folder] [ARGS="train.lr=1e-6"]
# make sft | reward | kto | orpo | simpo | rloo | grpo | ppo | pipeline ...    make plan | data | show | download STAGE=dpo ...
# make tune STAGE=dpo [TRIALS=10] ...
# make install [TORCH=cu130|cu128|cu126|cpu] | doctor | selftest | test | lint
PYTHON ?= python3
VENV ?= .venv
STAGE ?= dpo
STAGES := sft reward dpo kto orpo simpo rloo grpo ppo
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# Only the command line counts: NAME, DATA and the like are common in people's environments.
given = $(if $(filter command line,$(origin $(1))),$(value $(1)))
quote = '$(subst ','\'',$(1))'
key = $(if $(call given,$(2)),$(call quote,$(1)=$(call given,$(2))))
# A value with a slash or a dot, or that names a folder with something in it, is a path or a Hub id.
is_path = $(or $(findstring /,$(1)),$(findstring .,$(1)),$(shell test -d $(call quote,$(1)) && echo yes))
choice_or_path = $(if $(call given,$(2)),$(call key,$(1)$(if $(call is_path,$(call given,$(2))),.path),$(2)))
OVERRIDES = $(call choice_or_path,model,MODEL) $(call choice_or_path,data,DATA) $(call key,hw,HW) \
	$(call key,hw.devices,GPUS) $(call key,method,METHOD) $(call key,published,PUBLISHED) $(call key,output_dir,OUT) \
	$(call key,--args,ARGS)
# A plain `make dpo` adds an SFT term, without which some of its small model's replies loop. In the model's own file that
# would change a released experiment. No bundled pair is longer than 128 tokens, and a step then fits one micro-batch.
CHOSEN = $(strip $(foreach name,MODEL DATA METHOD PUBLISHED ARGS,$(call given,$(name))))
first_run = $(if $(CHOSEN)$(filter-out dpo,$(1)),,'loss.type=[sigmoid,sft]' train.max_length=128)
unexport STAGE MODEL DATA HW GPUS METHOD PUBLISHED OUT ARGS TORCH TRIALS

.PHONY: help $(STAGES) pipeline tune plan data show download list doctor selftest install install-flash-attn always lock \
	test test-slow test-gpu lint docs

help:
	@sed -n '1,4s/^# //p' Makefile

$(STAGES) pipeline: $(INSTALLED)
	@$(BIN)/alignment $@ $(call first_run,$@) $(OVERRIDES)

tune: $(INSTALLED)
	@$(BIN)/alignment $@ $(call quote,$(value STAGE)) $(OVERRIDES) $(call key,--trials,TRIALS)

plan data show download: $(INSTALLED)
	@$(BIN)/alignment $@ $(call quote,$(value STAGE)) $(call first_run,$(value STAGE)) $(OVERRIDES)

list doctor: $(INSTALLED)
	@$(BIN)/alignment $@

selftest: $(INSTALLED)
	@$(BIN)/alignment $@ $(call key,--args,ARGS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(if $(call given,TORCH),always)
	@$(PYTHON) scripts/install.py $(VENV) $(call key,--torch,TORCH) >&2
	@touch $@

install-flash-attn: $(INSTALLED)
	@$(BIN)/python -m scripts.install_flash_attn

lock:
	@$(PYTHON) -m scripts.lock

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -m slow

test-gpu: $(INSTALLED)
	$(BIN)/python -m pytest -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALLED)
	$(BIN)/python scripts/survey_models.py
	$(BIN)/python scripts/recipe_keys.py
	$(BIN)/python scripts/hardware_table.py
	$(BIN)/python scripts/published_table.py
	$(BIN)/python scripts/selftest_table.py
