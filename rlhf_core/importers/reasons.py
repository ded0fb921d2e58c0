"""Why a flag has no setting, for the flags that scripts commonly hold."""

import re

from .credentials import names_a_secret

# Patterns for the whole of a flag's name, or of its last dotted parts. The first that matches wins.
REASONS = {
    r".*(wandb|swanlab|tensorboard).*|logger\..*|report_to|run_name|log(ging)?_.*|plot_loss|perf|print_.*": (
        "metrics are recorded in the workspace, and where `tracking` in cluster.yaml says"
    ),
    r"trust_remote_code": "consent is yours to give: set trust_remote_code in cluster.yaml if the model needs it",
    r"save_path|output_dir|overwrite_output_dir|save_(hf.*|only_model|safetensors|value_network)": (
        "results go to models/"
    ),
    r"ckpt\..*|.*ckpt.*|save_.*|load_checkpoint|resume_from_checkpoint": "checkpoints are kept and resumed for you",
    r"eval[._].*|evaluation_strategy|do_eval|per_device_eval_batch_size|load_best_model_at_end": (
        "evaluation uses the held-out share of the data, data.held_out"
    ),
    r"flash_attn|attn_implementation|packing_samples|(neat_)?packing": "packing and kernel are chosen for you",
    r"load_in_8bit|.*quantization.*|double_quant.*|quant_config\..*": "lora.quantize has one format, 4-bit NF4",
    r"checkpoint_dir|adapter_name_or_path": "merge this adapter into its base model, and name the result in sft.from",
    r"critic_pretrain": "the critic has no setting for a starting model",
    r"ref_pretrain|ref_model.*": "the reference is the model in sft.from",
    r"(actor_|critic_)?(lora[._])?dropout|disable_(actor_|critic_)?dropout": "there is no dropout setting",
    r"top_[pk]|repetition_penalty|do_sample": "answers are sampled from the whole distribution, at ppo.temperature",
    r"template|prompt_template|(apply|tokenizer)_chat_template|input_template": (
        "the model's chat template is used, or the file in model.chat_template"
    ),
    r"grad_accum_dtype|zpg|overlap_comm|deepcompile|actor_init_on_gpu|.*reentrant|disable_trace_cache": (
        "DeepSpeed's tuning is chosen for you"
    ),
    r"(vllm_)?sync_(backend|with_ray)|enforce_eager|enable_prefix_caching": "vLLM's tuning is chosen for you",
    r"enable_vllm_is_correction|is_correction_.*": "the correction is always on, capped by ppo.importance_cap",
    r"ring_.*|ds[._]tensor_parallel_size": "training is data-parallel only, so each device holds whole sequences",
    r"async_.*": "ppo.max_staleness sets how far sampling runs ahead",
    r"(use_)?kl[._](loss|use_loss|estimator)": "there is no choice of KL estimator; ppo.kl_coef weighs it",
    r"enable_hybrid_engine|inference_tp_size|tp_gather_partition_size|unpin_actor_parameters|release_inference_cache": (
        "there is no hybrid engine; roles.sampler says how answers are sampled"
    ),
    r"adam[._](betas?\d?|eps(ilon)?)|optim|muon\..*": "the optimiser is AdamW, with no setting for its constants",
    r"critic\.(adam\..*|lr_.*|max_norm)|critic_(weight_decay|lora_.*)": "the critic shares the policy's setting",
    r"num_padding_at_beginning": "batches have no padding",
    r"data_split": "each stage has data of its own, and none is shared out between them",
    r"overwrite_cache|(preprocessing|dataloader)_.*|data_output_path|tokenized_path": "the prepare stage does this",
    r"address": "this is Ray's job server; for an existing cluster, set ray_address to the head's host:port",
    r"runtime_env(_json)?|working_dir|no_wait|master_(addr|port)|main_process_.*|(node|local|machine)_rank|rdzv_.*"
    r"|standalone|multi_gpu|use_deepspeed|ddp_.*": "workers are started for you",
    r"hostfile": "count its slots, and import again with --gpus N",
}


def reason_for(spelling: str) -> str | None:
    name = spelling.lstrip("-").replace("-", "_")
    if names_a_secret(name):
        return "tokens are never stored; keep yours in the environment"
    return next((why for pattern, why in REASONS.items() if re.fullmatch(rf"(?:.*\.)?(?:{pattern})", name)), None)
