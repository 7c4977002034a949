"""Maps the config keys of other training tools to advice on what to use here.

The names are those of transformers, TRL, PEFT, LLaMA-Factory, ms-swift, Axolotl, Megatron-LM and
Lightning. They are errors and are never translated, as few mean exactly what ours do.
"""

_BATCH = (
    "Use data.global_batch_size: the samples of a whole step, which is the batch of one device x "
    "accumulation steps x devices. data.pack_length bounds a micro-batch."
)

# Each key is a space-separated list of names that get the same advice.
_TABLE = {
    # The model.
    "model_name_or_path model_name model_id model_path name_or_path base_model "
    "pretrained_model_name_or_path model.name model.path": "Use model=auto model.pretrained=NAME.",
    "adapter_name_or_path adapters lora_model_dir": (
        "Use model=auto model.pretrained=FOLDER, with peft=continue to keep training the adapter."
    ),
    "tokenizer_name tokenizer_name_or_path": "Use model.tokenizer.",
    "add_special_tokens new_special_tokens additional_special_tokens special_tokens resize_vocab "
    "trainable_token_indices": "Use model.add_tokens.",
    "freeze_vision_tower freeze_vit freeze_vision_encoder": "Use model.freeze=[vision].",
    "freeze_multi_modal_projector freeze_aligner": "Use model.freeze=[connector].",
    "freeze_language_model freeze_llm": "Use model.freeze=[decoder].",
    "gradient_checkpointing activation_checkpointing vit_gradient_checkpointing": (
        "Use model.decoder.recompute_granularity=full, and the same under model.vision."
    ),
    "attn_implementation attn_impl flash_attn flash_attention": "Use model.attention_backend.",
    "torch_compile": "Use model.compile.",
    "api_key endpoint_key": "Put the key in the environment variable NEMO_VLM_API_KEY.",
    "trust_remote_code": "Use model.trust_remote_code.",
    # LoRA.
    "finetuning_type train_type tuner_type use_peft use_lora lora adapter": (
        "Use peft=lora, or leave it out to train every weight."
    ),
    "lora_rank lora_r r": "Use peft=lora peft.rank=N.",
    "lora_alpha": "Use peft=lora peft.alpha=N.",
    "lora_dropout": "Use peft=lora peft.dropout=P.",
    "lora_target lora_target_modules target_modules": (
        "Use peft=lora peft.modules=[q,v], and peft.parts for where. Unset is every linear layer."
    ),
    "modules_to_save lora_modules_to_save additional_target": "Use peft.train_in_full.",
    "load_in_4bit quantization_bit quant_bits bnb_4bit_quant_type quantization_method qlora": (
        "Use peft=lora model.quantize=nf4."
    ),
    "load_in_8bit": "Use peft=lora model.quantize=int8.",
    # The data.
    "dataset datasets dataset_name data_path train_file train_dataset data.name data.path": (
        "Use data.train."
    ),
    "eval_dataset val_dataset validation_file": "Use data.val.",
    "val_size val_set_size split_dataset_ratio": "Use data.val_fraction.",
    "image_folder image_dir media_dir": "Use data.media_root.",
    "max_train_samples": "Use data.max_samples.",
    "cutoff_len max_length max_seq_length model_max_length sequence_len": "Use data.seq_length.",
    "per_device_train_batch_size per_device_eval_batch_size train_batch_size batch_size "
    "micro_batch_size gradient_accumulation_steps accumulate_grad_batches": _BATCH,
    "image_max_pixels": "Use data.max_pixels.",
    "image_min_pixels": "Use data.min_pixels.",
    "video_fps": "Use data.fps.",
    "video_maxlen": "Use data.max_frames.",
    "default_system system_prompt": "Use data.system.",
    "template": "Leave it out to use the checkpoint's template, or use data.chat_template.",
    "dataloader_num_workers preprocessing_num_workers dataset_num_proc": "Use data.num_workers.",
    "sample_packing padding_free neat_packing": "Use data.packing, which is on by default.",
    # The optimizer.
    "learning_rate": "Use optim.lr.",
    "optimizer optim.name optim.type": "Leave it out: the optimizer is AdamW.",
    "vit_lr vision_lr aligner_lr mm_projector_lr": "Use optim.lr_scale, a factor for each part.",
    "lr_scheduler_type lr_scheduler lr_decay_style": "Use optim.schedule.",
    "lr_warmup_iters": "Use optim.warmup_steps.",
    "lr_warmup_fraction": "Use optim.warmup_ratio.",
    "max_grad_norm gradient_clip_val": "Use optim.clip_grad.",
    "adam_beta1 adam_beta2": "Use optim.betas=[0.9,0.999].",
    "adam_epsilon adam_eps": "Use optim.eps.",
    "optimizer_cpu_offload offload_optimizer": "Use optim.offload=true.",
    "exp_avg_dtype exp_avg_sq_dtype": "Use optim.moments=bf16.",
    "auto_find_batch_size": "Use memory.fit, which is on by default on a GPU.",
    # The run.
    "num_train_epochs num_epochs epochs": "Use trainer.max_epochs.",
    "train_iters": "Use trainer.max_steps.",
    "eval_steps eval_interval eval_strategy evaluation_strategy": "Use trainer.val_check_interval.",
    "bf16": "Use trainer.precision=bf16-mixed.",
    "fp16": "Use trainer.precision=16-mixed.",
    "torch_dtype mixed_precision": "Use trainer.precision.",
    "nproc_per_node num_processes num_gpus gpus": "Use trainer.devices.",
    "deepspeed fsdp": (
        "Use strategy.use_distributed_optimizer=true to shard the optimizer's state, or with "
        "the transformers backend strategy.fsdp=true. "
        "nemo-vlm-plan finds a layout that fits."
    ),
    "output_dir default_root_dir": "Use run_dir. nemo-vlm-export writes to out.",
    "resume_from_checkpoint ckpt_path": "To resume, run the same command with the same run_dir.",
    "save_steps save_interval save_strategy": "Use checkpoint.every_n_steps or .every_minutes.",
    "save_total_limit": "Use checkpoint.keep_last.",
    "load_best_model_at_end metric_for_best_model": "Use checkpoint.keep_best.",
    "report_to": "Use logger=wandb, tensorboard, csv or none.",
    "run_name": "Use logger.name.",
    "logging_steps log_every_n_steps log_interval": "Leave it out: every step is logged.",
    "config config_file config_name config_path": "Use experiment=FILE.",
    # Generation.
    "max_tokens": "Use generation.max_new_tokens.",
    "do_sample": "Use generation.temperature: 0 is greedy.",
}

ADVICE = {name: advice for names, advice in _TABLE.items() for name in names.split()}
