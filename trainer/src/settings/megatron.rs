//! Megatron's flags that ask for what flatshard always does. They are accepted, so that a command line carries over.

#[derive(Clone, Debug, clap::Args)]
pub(super) struct MegatronSwitches {
    #[arg(long, hide = true)]
    use_megatron_fsdp: bool,
    #[arg(long, hide = true)]
    use_distributed_optimizer: bool,
    #[arg(long, hide = true, conflicts_with = "no_overlap")]
    overlap_grad_reduce: bool,
    #[arg(long, hide = true, conflicts_with = "no_overlap")]
    overlap_param_gather: bool,
    #[arg(long, hide = true)]
    accumulate_allreduce_grads_in_fp32: bool,
    #[arg(long, hide = true)]
    calculate_per_token_loss: bool,
    #[arg(long, hide = true)]
    init_model_with_meta_device: bool,
    #[arg(long, hide = true)]
    fsdp_double_buffer: bool,
    #[arg(long, hide = true)]
    use_flash_attn: bool,
    #[arg(long, hide = true)]
    log_throughput: bool,
    #[arg(long, hide = true, value_parser = ["HuggingFaceTokenizer"])]
    tokenizer_type: Option<String>,
    #[arg(long, hide = true)]
    sequence_parallel: bool,
    #[arg(long, hide = true, conflicts_with = "no_overlap")]
    tp_comm_overlap: bool,
    #[arg(long, hide = true, value_parser = one)]
    pipeline_model_parallel_size: Option<u8>,
    #[arg(long, hide = true)]
    moe_grouped_gemm: bool,
    #[arg(long, hide = true)]
    moe_permute_fusion: bool,
    #[arg(long, hide = true, value_parser = ["alltoall"])]
    moe_token_dispatcher_type: Option<String>,
    #[arg(long, hide = true, value_parser = ["1"])]
    expert_tensor_parallel_size: Option<String>,
}

fn one(text: &str) -> Result<u8, &'static str> {
    if text == "1" {
        Ok(1)
    } else {
        Err("flatshard has no pipeline stages, so it must be 1; shard the model, or use --tensor-model-parallel-size")
    }
}
