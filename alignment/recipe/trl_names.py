"""The names that the pinned TRL and transformers accept, kept here so that checking a recipe imports neither.

tests/recipe/test_trl_names.py holds every list against the installed packages.
"""

from alignment.specs import STAGES

SCHEDULES = [
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup", "inverse_sqrt",
    "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay",
]  # fmt: skip

# Beside our own `adamw`, which is torch's fused one.
OPTIMIZERS = [
    "adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop", "adamw_8bit", "adamw_bnb_8bit",
    "paged_adamw_32bit", "paged_adamw_8bit", "lion_32bit", "lion_8bit", "paged_lion_32bit", "paged_lion_8bit",
]  # fmt: skip

_FREE_EVERYWHERE = [
    "adam_beta1", "adam_beta2", "optim_args", "lr_scheduler_kwargs", "tf32", "neftune_noise_alpha", "full_determinism",
    "torch_empty_cache_steps", "activation_checkpointing_kwargs", "pad_to_multiple_of",
    "logging_first_step", "log_level", "log_level_replica", "log_on_each_node", "disable_tqdm", "run_name", "project",
    "include_num_input_tokens_seen", "skip_memory_metrics", "debug", "ddp_timeout", "ddp_bucket_cap_mb",
    "ddp_find_unused_parameters", "torch_compile", "torch_compile_backend", "torch_compile_mode",
    "dataloader_num_workers", "dataloader_pin_memory", "dataloader_prefetch_factor",
]  # fmt: skip

_OWNERS = {
    "set output_dir": "output_dir",
    "set train.global_batch, or pin hw.micro_batch": (
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps auto_find_batch_size"
    ),
    "set train.epochs or train.max_steps": "num_train_epochs max_steps",
    "set train.lr": "learning_rate",
    "set train.schedule": "lr_scheduler_type",
    "set train.warmup_ratio or train.warmup_steps": "warmup_steps",
    "set train.optimizer": "optim optim_target_modules",
    "set train.weight_decay": "weight_decay",
    "set train.adam_epsilon": "adam_epsilon",
    "set train.max_grad_norm": "max_grad_norm",
    "set train.seed": "seed data_seed",
    "set train.dropout": "disable_dropout",
    "set train.max_length or train.max_prompt_length": "max_length truncation_mode",
    "set train.packing": "packing packing_strategy eval_packing",
    "set train.assistant_only": "assistant_only_loss completion_only_loss",
    "set train.log_steps": "logging_steps logging_strategy logging_nan_inf_filter",
    "set train.save_steps, train.save_minutes or train.keep_checkpoints": (
        "save_steps save_strategy save_total_limit save_only_model save_on_each_node enable_jit_checkpoint"
    ),
    "running the same command again resumes": (
        "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint"
    ),
    "set the key of the same meaning under `loss`": (
        "beta loss_type loss_weights label_smoothing label_smoothing_factor desirable_weight undesirable_weight"
    ),
    "set loss.gamma_beta_ratio, to gamma divided by loss.beta": "simpo_gamma",
    "set loss.nll_weight": "cpo_alpha",
    "set hw.precision": "bf16 fp16 bf16_full_eval fp16_full_eval",
    "set hw.checkpointing": "activation_checkpointing gradient_checkpointing gradient_checkpointing_kwargs",
    "set hw.share_prefixes": "padding_free use_liger_kernel liger_kernel_config use_cache",
    "choose with hw and hw.sharding": (
        "use_cpu fsdp fsdp_config deepspeed accelerator_config parallelism_config local_rank ddp_backend "
        "ddp_broadcast_buffers ddp_static_graph average_tokens_across_devices"
    ),
    "set report_to": "report_to trackio_space_id trackio_bucket_id trackio_static_space_id",
    "set hub.push, and give the token by `hf auth login` or HF_TOKEN": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
    ),
    "set the keys under `model`": "model_init_kwargs trust_remote_code chat_template_path eos_token pad_token",
    "rows are prepared by the keys under `data` and ordered by train.seed": (
        "dataset_text_field dataset_kwargs dataset_num_proc shuffle_dataset train_sampling_strategy length_column_name "
        "remove_unused_columns label_names dataloader_drop_last dataloader_in_order dataloader_persistent_workers "
        "dataloader_multiprocessing_context"
    ),
    "the reference is always the starting model": (
        "precompute_ref_log_probs precompute_ref_batch_size sync_ref_model ref_model_mixup_alpha ref_model_sync_steps"
    ),
    "set train.eval_steps and train.eval_rows": "eval_strategy eval_steps eval_delay eval_on_start do_eval",
    "set train.select=best and train.select_by": "load_best_model_at_end metric_for_best_model greater_is_better",
    "a run is evaluated when it ends; set the keys under `eval`": (
        "prediction_loss_only eval_do_concat_batches eval_use_gather_object eval_accumulation_steps "
        "batch_eval_metrics include_for_metrics do_train do_predict "
        "num_generations_eval log_completions log_multimodal num_completions_to_print log_unique_prompts "
        "log_completions_hub_repo"
    ),
    "set train.global_batch (prompts) and online.samples_per_prompt": (
        "num_generations generation_batch_size steps_per_generation"
    ),
    "sampling is set by online.max_new_tokens, online.temperature, online.top_p and online.top_k": (
        "max_completion_length temperature top_p top_k min_p repetition_penalty generation_kwargs chat_template_kwargs "
        "cache_implementation ds3_gather_for_generation use_transformers_continuous_batching use_transformers_paged "
        "transformers_continuous_batching_config max_tool_calling_iterations vllm_structured_outputs_regex "
        "cast_lm_head_to_fp32"
    ),
    "set online.vllm, online.vllm_memory or online.vllm_url": (
        "use_vllm vllm_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_gpu_memory_utilization "
        "vllm_max_model_length vllm_importance_sampling_cap"
    ),
    "rewards are weighted and added up as online.reward lists them, such as '[answer,0.2*format]'": (
        "reward_weights multi_objective_aggregation"
    ),
    "set online.epochs": "num_iterations",
    "set online.clip or online.clip_high": "epsilon epsilon_high",
    "it looks at one micro-batch, so the result would depend on the hardware; loss.beta keeps entropy up": (
        "top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min entropy_coef_max entropy_coef_delta "
        "entropy_target"
    ),
}

# Fields that the recipe or the plan owns, each with what to do instead.
OWNED_FIELDS = {name: cure for cure, names in _OWNERS.items() for name in names.split()}


def free_fields(stage: str) -> list[str]:
    """What `trl.NAME=value` may set."""
    return [*_FREE_EVERYWHERE, *STAGES[stage].trl_fields]
