"""Where to find the settings that people know from `TrainingArguments`, TRL's `SFTConfig` and peft's `LoraConfig`."""

_ARGS = "workload.args"

# Each of our keys, with the names that other trainers have for it.
_OURS = {
    "steps": "max_steps num_steps",
    "epochs": "num_train_epochs num_epochs",
    "seed": "data_seed",
    "name": "run_name",
    "output": "output_dir",
    "resume": "resume_from_checkpoint",
    "device": "use_cpu no_cuda",
    "recompute": "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing",
    "clip_grad_norm": "max_grad_norm gradient_clipping",
    "precision: bf16": "bf16 fp16 mixed_precision",
    "tensorboard: true": "report_to logging_dir",
    "pipeline.microbatches": "gradient_accumulation_steps",
    "data_parallel.sharding": "fsdp fsdp_config deepspeed",
    "eval.every_steps": "eval_steps eval_strategy evaluation_strategy do_eval",
    "checkpoint.every_steps": "save_steps save_strategy",
    "checkpoint.keep": "save_total_limit",
    "timeouts.compute_s": "ddp_timeout",
    "workload.huggingface": "model model_name model_name_or_path",
    f"{_ARGS}.text": "dataset dataset_name train_dataset train_file data_files",
    f"{_ARGS}.eval_text": "eval_dataset validation_file",
    f"{_ARGS}.text_field": "dataset_text_field",
    f"{_ARGS}.columns": "column_mapping column_map",
    f"{_ARGS}.revision": "model_revision",
    f"{_ARGS}.lora.start_from": "adapter_name_or_path lora_model_dir adapter_path",
    f"{_ARGS}.subset": "dataset_config dataset_config_name",
    f"{_ARGS}.chat_template": "chat_template_path",
    f"{_ARGS}.packing": "",
    f"{_ARGS}.microbatch_size": "per_device_train_batch_size per_device_eval_batch_size batch_size",
    f"{_ARGS}.sequence_length": "max_length max_seq_length block_size",
    f"{_ARGS}.optimizer": "optim",
    f"{_ARGS}.learning_rate": "lr",
    f"{_ARGS}.weight_decay": "",
    f"{_ARGS}.warmup_steps": "warmup_ratio",
    f"{_ARGS}.decay": "lr_scheduler_type",
    f"{_ARGS}.final_learning_rate": "lr_scheduler_kwargs min_lr",
    f"{_ARGS}.dtype": "torch_dtype",
    f"{_ARGS}.lora": "peft_config use_peft",
    f"{_ARGS}.lora.rank": "r lora_r lora_rank",
    f"{_ARGS}.lora.alpha": "lora_alpha",
    f"{_ARGS}.lora.dropout": "lora_dropout",
    f"{_ARGS}.lora.targets": "target_modules lora_target_modules",
}
_NEEDLESS = {
    "every step is logged": "logging_steps logging_strategy logging_first_step",
    "only a conversation's answers count in any case": "assistant_only_loss completion_only_loss",
    "data is read ahead in any case": "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor",
    "columns that are not used are listed in any case": "remove_unused_columns",
    "a job always trains": "do_train task_type",
    "a folder with results is never overwritten": "overwrite_output_dir",
}
_NOT_OFFERED = {
    "quantised training": "load_in_4bit load_in_8bit quantization_config quantization_bit bnb_4bit_quant_type qlora",
    "training on preferences": "dpo orpo kto beta ref_model reward_model",
    "training on images": "image_processor image_column image_folder",
}


def _advice() -> dict[str, str]:
    advice = {}
    for ours in _OURS:
        path = ours.partition(":")[0]
        advice[path.rpartition(".")[2]] = f"It belongs at '{ours}'."
    for ours, keys in _OURS.items():
        advice |= dict.fromkeys(keys.split(), f"Use '{ours}' for that.")
    for reason, keys in _NEEDLESS.items():
        advice |= dict.fromkeys(keys.split(), f"Leave it out, as {reason}.")
    for feature, keys in _NOT_OFFERED.items():
        advice |= dict.fromkeys(keys.split(), f"Stageward does no {feature}.")
    return advice


ADVICE = _advice()
"""What to say about another trainer's key, or about one of ours that stands in the wrong section."""
