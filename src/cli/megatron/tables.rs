//! What becomes of the flags of Megatron and Transformers that flatshard has no counterpart of.
//!
//! A name that ends in `*` stands for all that start with it.

pub(super) enum Verdict {
    /// It changes speed, memory, logs or roundings at most.
    Harmless,
    Refused(&'static str),
}

const HARMLESS: &[&str] = &[
    // Sharding and collectives.
    "use-megatron-fsdp megatron-fsdp-version use-torch-fsdp2 torch-fsdp2-* use-distributed-optimizer overlap-* no-align-*
     ddp-* fsdp-* use-nccl-ub disable-symmetric-registration use-sharp sharp-enabled-group create-all-gather-group
     suggested-communication-unit-size enable-full-sharding-in-hsdp init-model-with-meta-device use-cpu-initialization
     accumulate-allreduce-grads-in-fp32 no-gradient-reduce-div-fusion megatron-fsdp-enable-* megatron-fsdp-max-pool-*
     megatron-fsdp-grad-comm-dtype distributed-backend distributed-timeout-seconds-after-init nccl-communicator-config-path
     high-priority-* disable-gloo-process-groups use-tp-pp-dp-mapping local-rank sequence-parallel tp-comm-* no-tp-comm-*
     disable-tp-comm-* cp-comm-type hierarchical-context-parallel-sizes expert-tensor-parallel-size delay-wgrad-compute
     no-async-tensor-model-parallel-allreduce decrease-batch-size-if-needed",
    // Kernels, and how numbers are stored.
    "use-mcore-models transformer-impl attention-backend use-flash-attn flash-attention-version attention-softmax-in-fp32
     apply-query-key-layer-scaling apply-layernorm-1p no-masked-softmax-fusion no-bias-gelu-fusion no-bias-swiglu-fusion
     no-bias-dropout-fusion no-rope-fusion no-persist-layer-norm cross-entropy-loss-fusion cross-entropy-fusion-impl
     fused-residual-rmsnorm use-te-activation-func use-transformer-engine-op-fuser disable-jit-fuser enable-cuda-graph
     external-cuda-graph cuda-graph-* optimizer-cuda-graph disable-bf16-reduced-precision-matmul calculate-per-token-loss
     use-precision-aware-optimizer main-grads-dtype megatron-fsdp-main-grads-dtype te-rng-tracker enable-experimental
     min-loss-scale hysteresis loss-scale fp8-recipe fp8-margin fp8-interval fp8-amax-* fp8-param-gather
     keep-fp8-transpose-cache reuse-grad-buf-for-mxfp8-param-ag",
    // Experts.
    "moe-grouped-gemm moe-use-legacy-grouped-gemm moe-use-grouped-tensor moe-permute-fusion* moe-router-fusion moe-token-dispatcher-type moe-enable-deepep
     moe-flex-dispatcher-* moe-deepep-* moe-hybridep-* moe-router-dtype moe-router-padding-* moe-layer-recompute
     moe-per-layer-logging",
    // Memory.
    "recompute-activations recompute-method recompute-num-layers recompute-modules distribute-saved-activations manual-gc*
     no-manual-gc-eval empty-unused-memory-level optimizer-offload-fraction use-torch-optimizer-for-cpu-offload no-pin-cpu-*
     fine-grained-activation-offloading offload-modules",
    // Data.
    "num-workers no-mmap-bin-files no-create-attention-mask-in-dataloader num-dataset-builder-threads tiktoken-*
     dataloader-fast-cache-load dataloader-defer-npy-index-mmap test-data-path trust-remote-code tokenizer-hf-no-use-fast
     eval-micro-batch-size",
    // Checkpoints, whose schedule follows the flags.
    "ckpt-format auto-detect-ckpt-format ckpt-fully-parallel-* no-ckpt-* ckpt-assume-constant-structure dist-ckpt-*
     use-dist-ckpt async-* use-persistent-ckpt-worker non-persistent-* no-load-rng no-save-rng
     override-opt_param-scheduler override-opt-param-scheduler exit-signal-handler* no-strict-fsdp-dtensor-load",
    // Logs and checks.
    "log-throughput log-progress log-params-norm log-num-zeros-in-grad log-timers-to-tensorboard log-memory-*
     log-validation-ppl-to-tensorboard log-world-size-to-tensorboard log-device-memory-used log-max-attention-logit
     log-straggler log-energy no-log-* logging-level timing-log-* tensorboard-log-interval tensorboard-queue-size
     profile* use-pytorch-profiler pytorch-profiler-*
     record-memory-history record-shapes memory-snapshot-path nvtx-ranges no-one-logger one-logger-* app-tag-* otel-*
     flight-recorder-* straggler-* no-barrier-with-level-1-timing no-check-for-nan-in-loss-and-grad check-* rerun-mode
     train-sync-interval enable-ft-package calc-ft-timeouts wandb-*",
];

/// Flags that are harmless with one value, and what stands against any other.
const ONLY: &[(&str, &str, &str)] = &[
    ("pipeline-model-parallel-size", "1", NO_PIPELINE),
    ("tokenizer-type", "HuggingFaceTokenizer", NO_TOKENIZER),
    ("vocab-extra-ids", "0", "add the tokens to the tokenizer"),
    ("null-tokenizer-pad-id", "-1", "every token of a token file counts in the loss"),
    ("rotary-percent", "1", NO_FAMILY),
    ("moe-layer-freq", "1", "give --model a qwen3_moe config with mlp_only_layers"),
    ("moe-router-score-function", "softmax", NO_FAMILY),
    ("dataloader-type", "single", "only single's order of samples can be kept"),
    ("mid-level-dataset-surplus", "0.005", "only the default's order of samples can be kept"),
    ("lr-warmup-init", "0", "the warm-up starts at 0"),
    ("weight-decay-incr-style", "constant", "weight decay is constant"),
    ("main-params-dtype", "fp32", "main weights are in fp32"),
    ("megatron-fsdp-main-params-dtype", "fp32", "main weights are in fp32"),
];

const NO_PIPELINE: &str = "flatshard has no pipeline stages; leave it out, and sharding spreads the model";
const NO_TOKENIZER: &str = "flatshard reads only a tokenizer.json; give --tokenizer-type HuggingFaceTokenizer, and to \
                            --tokenizer-model a folder or hub name with the same tokens, such as openai-community/gpt2";
const NO_FAMILY: &str = "no family of flatshard's computes that";

/// They come before [`HARMLESS`].
const REFUSED: &[(&str, &str)] = &[
    (
        "pipeline-* num-layers-per-virtual-pipeline-stage num-virtual-stages-per-pipeline-rank decoder-first-pipeline-*
         decoder-last-pipeline-* account-for-* microbatch-group-size-per-virtual-pipeline-stage",
        NO_PIPELINE,
    ),
    ("vocab-file merge-file tokenizer-sentencepiece-* tokenizer-special-tokens", NO_TOKENIZER),
    (
        "multi-latent-attention q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim mtp-* squared-relu
         quick-geglu rotary-interleaved rotary-seq-len-* rotary-scaling-factor rope-type yarn-* mscale* no-rope-freq qk-l2-norm
         qk-clip* attention-output-gate softmax-type window-attn-skip-freq apply-residual-connection-post-layernorm
         fp32-residual-connection hybrid-* is-hybrid-model mamba-* spec use-mup mup-* encoder-* moe-shared-expert-*
         moe-router-num-groups moe-router-group-topk moe-router-topk-scaling-factor moe-router-enable-expert-bias
         moe-router-bias-update-rate moe-router-force-* moe-input-jitter-eps moe-apply-probs-on-input moe-latent-size
         moe-use-upcycling",
        NO_FAMILY,
    ),
    ("moe-expert-capacity-factor moe-pad-expert-input-to-capacity moe-token-drop-policy", "flatshard drops no token"),
    ("embedding-init-method-std init-method-xavier-uniform no-initialization", "all weights start from --init-method-std"),
    ("fp4-*", "flatshard has no FP4; give --fp8-format"),
    ("first-last-layers-bf16 num-layers-at-* no-fp8-wgrad", "flatshard's FP8 is for all blocks and all their matmuls"),
    ("start-weight-decay end-weight-decay", "weight decay is constant; give --weight-decay"),
    ("apply-wd-to-qk-layernorm no-weight-decay-cond-type", "exactly the tensors of two or more dimensions decay"),
    ("use-checkpoint-args use-checkpoint-opt*", "leave it out: a resume takes each flag that it is not given from the checkpoint"),
    ("no-save-optim", "every save is whole; `flatshard checkpoint strip` cuts one down"),
    ("ckpt-step", "give --load that step's folder"),
    ("exit-on-missing-checkpoint", "leave it out: only a --load that is also --save may be empty"),
    ("skip-train", "use `flatshard eval`"),
    ("data-args-path per-split-data-args-path", "give that file's weights and paths to --data-path"),
    ("dataloader-inter-document-masking", "give --reset-attention-mask --reset-position-ids"),
    ("fim-* phase-transition-iterations", "flatshard cannot make those samples"),
    ("full-validation eval-global-batch-size", "an evaluation takes --eval-iters global batches, and no sample twice"),
    ("sft sft-*", "give a file of chats to --data-path"),
    ("perform-rl-step rl-*", "give --objective grpo"),
    // Transformers' and TRL's.
    ("gradient-checkpointing", "give --recompute"),
    ("learning-rate", "give --lr"),
    ("lr-scheduler-type", "give --lr-decay-style"),
    ("warmup-steps", "give --lr-warmup-iters"),
    ("warmup-ratio", "give --lr-warmup-fraction"),
    ("max-steps", "give --train-iters"),
    ("num-train-epochs", "give --epochs"),
    ("per-device-train-batch-size batch-size", "give --micro-batch-size, and --global-batch-size for a whole step"),
    ("gradient-accumulation-steps", "give --global-batch-size, the samples of a step on all ranks together"),
    ("max-grad-norm", "give --clip-grad"),
    ("adam-epsilon", "give --adam-eps"),
    ("optim", "give --optimizer"),
    ("model-name-or-path", "give --model"),
    ("dataset-name train-file", "give files to --data-path"),
    ("max-length max-seq-length block-size", "give --seq-length"),
    ("packing", "give --pack"),
    ("output-dir", "give --save"),
    ("resume resume-from-checkpoint", "give --load"),
    ("save-steps", "give --save-interval"),
    ("save-total-limit", "give --keep-last"),
    ("eval-steps", "give --eval-interval"),
    ("logging-steps", "give --log-interval"),
    ("report-to", "give --tensorboard-dir or --metrics"),
    ("lora-r use-peft", "give --lora-rank"),
    ("lora-dropout", "leave it out: adapters have no dropout"),
    ("tp tp-size", "give --tensor-model-parallel-size"),
    ("lora-target-modules", "give --lora-targets"),
    ("fsdp deepspeed attn-implementation", "leave it out: flatshard shards, and has its own attention"),
];

/// For a flag with this `value`. `None` if it is unknown.
pub(super) fn verdict(name: &str, value: &str) -> Option<Verdict> {
    if let Some(&(_, only, reason)) = ONLY.iter().find(|(known, ..)| *known == name) {
        let is_same = value == only || value.parse::<f64>().is_ok_and(|number| only.parse() == Ok(number));
        return Some(if is_same { Verdict::Harmless } else { Verdict::Refused(reason) });
    }
    // Transformers takes both spellings.
    let dashed = name.replace('_', "-");
    if let Some((_, reason)) = REFUSED.iter().find(|(names, _)| is_among(&dashed, names)) {
        return Some(Verdict::Refused(reason));
    }
    HARMLESS.iter().any(|names| is_among(name, names)).then_some(Verdict::Harmless)
}

fn is_among(name: &str, names: &str) -> bool {
    names.split_whitespace().any(|known| known.strip_suffix('*').map_or(name == known, |start| name.starts_with(start)))
}
