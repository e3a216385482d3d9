#!/usr/bin/env python3
"""Writes a real PyTorch distributed checkpoint of a tiny model, and the 10 steps that its writer goes on with.

  torch_checkpoints.py fsdp2 DIR --architecture qwen3_moe    FSDP2 round a Transformers model
  torch_checkpoints.py torchtitan DIR                        FSDP2 with torchtitan's names, RoPE and optimizer state
  torch_checkpoints.py megatron DIR --device cuda --ranks 1  Megatron-FSDP round Megatron-core's GPTModel
  torch_checkpoints.py bin DIR                               only a pytorch_model.bin, of views with known values

DIR gets source/ (the checkpoint), model/config.json, tokens.npy, next.jsonl (the steps), flags.txt (of the `train`
that repeats them), and full.safetensors: the checkpoint's whole tensors, as flatshard names and orders them.

With --flatshard PATH it imports the checkpoint, trains on another count of ranks, and compares the steps.
Needs torch, transformers and numpy, and for `megatron` Megatron-LM on PYTHONPATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

SAVED_STEP, NEXT_STEPS = 3, 10
SEQ_LENGTH, BATCH = 12, 6
# None is a default of flatshard, so a setting that the import loses changes the steps.
LR, BETAS, EPS, WEIGHT_DECAY = 3e-3, (0.8, 0.97), 1e-7, 0.05
VOCAB, PADDED_VOCAB, HIDDEN, FFN, LAYERS = 19, 24, 8, 5, 2
HEADS, KV_HEADS, HEAD_DIM = 4, 2, 8
NORM_EPS, ROPE_THETA = 1e-6, 10000
EXPERTS = 4

Tensors = dict[str, Tensor]


@dataclass
class Trainer:
    """What differs between the writers."""

    logits: Callable[[Tensor], Tensor]
    zero_grad: Callable[[], None]
    update: Callable[[], float]  # Returns the gradient's norm.
    save: Callable[[Path], None]


def make_config(args: argparse.Namespace) -> Any:
    settings = {"vocab_size": VOCAB, "bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": args.tied}
    if args.architecture == "gpt2":
        settings |= {"n_embd": HEADS * HEAD_DIM, "n_inner": FFN, "n_layer": LAYERS, "n_head": HEADS, "n_positions": 16}
        settings |= {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "layer_norm_epsilon": NORM_EPS}
        return AutoConfig.for_model("gpt2", **settings)
    settings |= {"hidden_size": HIDDEN, "intermediate_size": FFN, "num_hidden_layers": LAYERS, "rms_norm_eps": NORM_EPS}
    settings |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM}
    if args.architecture == "qwen3_moe":
        settings |= {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": FFN}
        settings |= {"norm_topk_prob": True, "experts_implementation": "eager"}
    return AutoConfig.for_model(args.architecture, max_position_embeddings=16, **settings)


def perturb(model: nn.Module) -> None:
    """Norms of one, biases of zero and near-uniform attention would hide mistakes."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape).to(parameter.device) * 0.2)


class TitanBlock(nn.Module):
    """A Llama block under torchtitan's names. Its RoPE turns neighbours, where Transformers' turns halves."""

    def __init__(self) -> None:
        super().__init__()
        queries, keys = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
        self.attention = linears(wq=(HIDDEN, queries), wk=(HIDDEN, keys), wv=(HIDDEN, keys), wo=(queries, HIDDEN))
        self.feed_forward = linears(w1=(HIDDEN, FFN), w2=(FFN, HIDDEN), w3=(HIDDEN, FFN))
        self.attention_norm = nn.RMSNorm(HIDDEN, NORM_EPS)
        self.ffn_norm = nn.RMSNorm(HIDDEN, NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (self.attention[name](normed).unflatten(-1, (-1, HEAD_DIM)) for name in ("wq", "wk", "wv"))
        heads = (part.transpose(1, 2) for part in (turn_pairs(q), turn_pairs(k), v))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.attention["wo"](mixed.transpose(1, 2).flatten(2))
        normed = self.ffn_norm(x)
        gated = functional.silu(self.feed_forward["w1"](normed)) * self.feed_forward["w3"](normed)
        return x + self.feed_forward["w2"](gated)


def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def turn_pairs(x: Tensor) -> Tensor:
    angles = torch.outer(torch.arange(x.shape[1]), ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM))
    turns = torch.exp(1j * angles).to(x.device)[:, None]
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns).flatten(-2)


class TitanLlama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCAB, HIDDEN)
        self.layers = nn.ModuleList(TitanBlock() for _ in range(LAYERS))
        self.norm = nn.RMSNorm(HIDDEN, NORM_EPS)
        self.output = nn.Linear(HIDDEN, VOCAB, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.output(self.norm(x))


def fsdp2_trainer(args: argparse.Namespace) -> Trainer:
    is_titan = args.writer == "torchtitan"
    model = TitanLlama() if is_titan else AutoModelForCausalLM.from_config(make_config(args))
    perturb(model)
    mesh = init_device_mesh(args.device, (args.ranks,))
    blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
    blocks[0] = checkpoint_wrapper(blocks[0])
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, LR, BETAS, EPS)

    def update() -> float:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().item()
        optimizer.step()
        return norm

    def save(folder: Path) -> None:
        options = StateDictOptions(flatten_optimizer_state_dict=is_titan)
        weights, state = get_state_dict(model, optimizer, options=options)
        if is_titan:
            dcp.save({**weights, "optimizer": state, "train_state": {"step": SAVED_STEP}}, checkpoint_id=folder)
        else:
            dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=folder)

    logits = model if is_titan else lambda tokens: model(tokens, use_cache=False).logits
    return Trainer(logits, optimizer.zero_grad, update, save)


def megatron_model(args: argparse.Namespace) -> Any:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    is_gpt2 = args.architecture == "gpt2"
    experts = EXPERTS if args.architecture == "qwen3_moe" else None
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=HEADS * HEAD_DIM if is_gpt2 else HIDDEN,
        ffn_hidden_size=FFN,
        num_attention_heads=HEADS,
        num_query_groups=HEADS if is_gpt2 else KV_HEADS,
        kv_channels=HEAD_DIM,
        normalization="LayerNorm" if is_gpt2 else "RMSNorm",
        layernorm_epsilon=NORM_EPS,
        gated_linear_unit=not is_gpt2,
        activation_func=nn.GELU("tanh").forward if is_gpt2 else functional.silu,
        add_bias_linear=is_gpt2,
        add_qkv_bias=args.architecture == "qwen2",
        qk_layernorm=args.architecture.startswith("qwen3"),
        num_moe_experts=experts,
        moe_router_load_balancing_type="none",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(experts, qk_layernorm=config.qk_layernorm, normalization=config.normalization)
    positions = "learned_absolute" if is_gpt2 else "rope"
    return GPTModel(
        config, spec, PADDED_VOCAB, 16, position_embedding_type=positions, share_embeddings_and_output_weights=args.tied
    )


class Float32Module(nn.Module):
    """Stands in for the training script's Float16Module, whose level in the parameters' names the writer counts on."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module
        self.config = module.config

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.module(*inputs)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        return self.module.state_dict(*args, **options)


def create_adam_state(adam: Any) -> None:
    """The writer needs each weight's state on all ranks. PyTorch's AdamW makes none where a rank's shard is empty."""
    for group in adam.param_groups if isinstance(adam, torch.optim.AdamW) else []:
        for weight in group["params"]:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[weight] = {"step": torch.tensor(0.0), **moments}


def megatron_trainer(args: argparse.Namespace) -> Trainer:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.transformer.enums import AttnBackend
    from megatron.core.utils import unwrap_model
    from megatron.training.checkpointing import generate_state_dict, preprocess_fsdp_dtensor_state_dict

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    module = Float32Module(megatron_model(args)).to(args.device)
    perturb(module)
    sharding = DistributedDataParallelConfig(
        use_megatron_fsdp=True,
        use_distributed_optimizer=True,
        data_parallel_sharding_strategy="optim_grads_params",
        overlap_grad_reduce=True,
        overlap_param_gather=True,
    )
    device = torch.empty(0, device=args.device).device
    model = FullyShardedDataParallel(config=module.config, ddp_config=sharding, module=module, device=device)
    adam = {"adam_beta1": BETAS[0], "adam_beta2": BETAS[1], "adam_eps": EPS, "weight_decay": WEIGHT_DECAY}
    optimizer = get_megatron_optimizer(
        OptimizerConfig(lr=LR, min_lr=LR, use_distributed_optimizer=True, **adam), [model]
    )
    create_adam_state(optimizer.optimizer)
    scheduler = OptimizerParamScheduler(
        optimizer, LR, LR, LR, 0, 1000, "constant", WEIGHT_DECAY, WEIGHT_DECAY, 1000, "constant"
    )
    # What the writer and the import read of the training script's arguments, with an enum and a dtype as those have.
    script_args = argparse.Namespace(
        ckpt_format="fsdp_dtensor",
        no_save_optim=False,
        no_save_rng=True,
        use_distributed_optimizer=True,
        swiglu=module.config.gated_linear_unit,
        num_experts=module.config.num_moe_experts,
        num_attention_heads=HEADS,
        consumed_train_samples=SAVED_STEP * BATCH,
        global_batch_size=BATCH,
        apply_layernorm_1p=False,
        attention_backend=AttnBackend.local,
        params_dtype=torch.float32,
    )

    def logits(tokens: Tensor) -> Tensor:
        positions = torch.arange(SEQ_LENGTH, device=device).expand_as(tokens)
        future = torch.ones(1, 1, SEQ_LENGTH, SEQ_LENGTH, dtype=torch.bool, device=device).triu(1)
        # The import cuts the vocabulary's padding off, so that takes no part in the loss here either.
        return model(tokens, positions, future)[..., :VOCAB]

    def zero_grad() -> None:
        model.zero_grad_buffer()
        optimizer.zero_grad()

    def update() -> float:
        model.finish_grad_sync()
        _, norm, _ = optimizer.step()
        scheduler.step(BATCH)
        return float(norm)

    def save(folder: Path) -> None:
        chunks = unwrap_model([model])
        state = generate_state_dict(script_args, chunks, optimizer, scheduler, None, iteration=SAVED_STEP)
        state = preprocess_fsdp_dtensor_state_dict(script_args, state, chunks[0])
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / f"iter_{SAVED_STEP:07}"))
        (folder / "latest_checkpointed_iteration.txt").write_text(str(SAVED_STEP))

    return Trainer(logits, zero_grad, update, save)


def batch_of(folder: Path, step: int) -> Tensor:
    samples = torch.from_numpy(np.load(folder / "tokens.npy")).long().unfold(0, SEQ_LENGTH + 1, SEQ_LENGTH)
    return samples[(step - 1) * BATCH : step * BATCH]


def loss_of(logits: Tensor, batch: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def run_rank(rank: int, args: argparse.Namespace, rendezvous: str) -> None:
    torch.set_num_threads(1)
    if args.device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if args.device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=args.ranks)
    torch.manual_seed(0)
    trainer = megatron_trainer(args) if args.writer == "megatron" else fsdp2_trainer(args)
    lines = []
    for step in range(1, SAVED_STEP + NEXT_STEPS + 1):
        batch = batch_of(args.folder, step).chunk(args.ranks)[rank].to(args.device)
        trainer.zero_grad()
        loss = loss_of(trainer.logits(batch[:, :-1]), batch)
        loss.backward()
        norm = trainer.update()
        mean = loss.detach() / args.ranks
        dist.all_reduce(mean)
        lines.append(json.dumps({"step": step, "loss": mean.item(), "grad_norm": norm}) + "\n")
        if step == SAVED_STEP:
            trainer.save(args.folder / "source")
    if rank == 0:
        (args.folder / "next.jsonl").write_text("".join(lines[SAVED_STEP:]))
    dist.barrier()
    dist.destroy_process_group()


def renamed(tensors: Tensors, names: dict[str, str]) -> Tensors:
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def from_torchtitan(tensors: Tensors) -> Tensors:
    for name, tensor in tensors.items():
        if name.endswith(("wq.weight", "wk.weight")):
            tensors[name] = tensor.view(-1, HEAD_DIM // 2, 2, HIDDEN).transpose(1, 2).reshape(tensor.shape)
    names = {f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"}
    names |= {f"feed_forward.w{n + 1}": f"mlp.{part}_proj" for n, part in enumerate(("gate", "down", "up"))}
    names |= {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    names |= {"tok_embeddings": "embed_tokens", "model.output": "lm_head"}
    return renamed({f"model.{name}": tensor for name, tensor in tensors.items()}, names)


def from_megatron(source: Tensors, architecture: str) -> Tensors:
    is_gpt2 = architecture == "gpt2"
    groups = HEADS if is_gpt2 else KV_HEADS
    tensors = {}
    for name, tensor in source.items():
        if "linear_qkv" in name:
            parts = tensor.unflatten(0, (groups, -1)).split([HEADS // groups * HEAD_DIM, HEAD_DIM, HEAD_DIM], dim=1)
            for letter, part in zip("qkv", parts, strict=True):
                tensors[name.replace("linear_qkv", f"{letter}_proj")] = part.flatten(0, 1)
            if is_gpt2:
                tensors[name] = torch.cat([tensors.pop(name.replace("linear_qkv", f"{x}_proj")) for x in "qkv"])
        else:
            tensors[name] = tensor[:VOCAB] if "word_embeddings" in name or "output_layer" in name else tensor
    if is_gpt2:
        tensors = {name: tensor.t() if "linear_" in name else tensor for name, tensor in tensors.items()}
        names = {"embedding.word_embeddings": "transformer.wte", "embedding.position_embeddings": "transformer.wpe"}
        names |= {"decoder.layers": "transformer.h", "decoder.final_layernorm": "transformer.ln_f"}
        names |= {"input_layernorm": "ln_1", "pre_mlp_layernorm": "ln_2", "self_attention": "attn"}
        names |= {"linear_qkv": "c_attn", "linear_proj": "c_proj", "linear_fc1": "c_fc", "linear_fc2": "c_proj"}
        return renamed(tensors, names | {"output_layer": "lm_head"})
    for layer in range(LAYERS if architecture == "qwen3_moe" else 0):
        prefix = f"decoder.layers.{layer}.mlp.experts"
        experts = [f"{prefix}.local_experts.{expert}.linear_fc" for expert in range(EXPERTS)]
        gate_up = [torch.cat([tensors.pop(f"{expert}1.weight_{half}") for half in "wv"]) for expert in experts]
        tensors[f"{prefix}.gate_up_proj"] = torch.stack(gate_up)
        tensors[f"{prefix}.down_proj"] = torch.stack([tensors.pop(f"{expert}2.weight") for expert in experts])
    names = {"embedding.word_embeddings": "model.embed_tokens", "output_layer": "lm_head", "decoder.": "model."}
    names |= {"final_layernorm": "norm", "pre_mlp_layernorm": "post_attention_layernorm", "router": "gate"}
    names |= {"self_attention": "self_attn", "linear_proj": "o_proj", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}
    names |= {"linear_fc1.weight_w": "gate_proj.weight", "linear_fc1.weight_v": "up_proj.weight"}
    return renamed(tensors, names | {"linear_fc2": "down_proj"})


def read_whole(args: argparse.Namespace, scratch: Path) -> dict[str, Tensors]:
    """The weights and both moments, put together by PyTorch's own reader, in Transformers' layout."""
    dcp_to_torch_save(next((args.folder / "source").rglob(".metadata")).parent, scratch / "whole.pt")
    saved = torch.load(scratch / "whole.pt", weights_only=False)
    whole = {}
    for kind in ("weights", "exp_avg", "exp_avg_sq"):
        if args.writer == "torchtitan":
            names = [name for name in saved if name.endswith(".weight")]
            tensors = {n: saved[n] if kind == "weights" else saved["optimizer"][f"state.{n}.{kind}"] for n in names}
            whole[kind] = from_torchtitan(tensors)
            continue
        root = saved.get("app", saved)
        state = root.get("optim", root.get("optimizer"))["state"]
        tensors = root["model"] if kind == "weights" else {name: own[kind] for name, own in state.items()}
        tensors = {name.replace("module.", ""): t for name, t in tensors.items() if isinstance(t, Tensor)}
        whole[kind] = from_megatron(tensors, args.architecture) if args.writer == "megatron" else tensors
    return whole


def write_full_tensors(args: argparse.Namespace, scratch: Path) -> None:
    whole = read_whole(args, scratch)
    model = AutoModelForCausalLM.from_config(make_config(args))
    full = {}
    for name, parameter in model.named_parameters():
        parameter.data.copy_(whole["weights"][name])
        for kind, tensors in whole.items():
            full[f"{kind}/{name}" if kind == "weights" else f"optimizer/{kind}/{name}"] = tensors[name].contiguous()
    # The layout is right only if Transformers then computes the writer's next loss.
    batch = batch_of(args.folder, SAVED_STEP + 1)
    loss = loss_of(model(batch[:, :-1]).logits, batch).item()
    wanted = read_lines(args.folder / "next.jsonl")[0]["loss"]
    if abs(loss - wanted) > 1e-5 * wanted:
        sys.exit(f"Transformers computes {loss} from the checkpoint, and its writer {wanted}")
    save_file(full, args.folder / "full.safetensors")


def write_bin(folder: Path) -> None:
    grid = torch.arange(24.0).view(4, 6)
    tensors = {"whole": nn.Parameter(grid), "transposed": grid.t(), "inner": grid[1:3, 1::2], "empty": grid[:0]}
    tensors |= {"repeated": grid[1, :2].expand(2, 2), "bf16": grid.bfloat16()[3], "fp16": grid.half()[:, 5]}
    torch.save(tensors, folder / "pytorch_model.bin")
    torch.save({"whole": grid}, folder / "old.bin", _use_new_zipfile_serialization=False)


def read_lines(path: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def compare_with_flatshard(args: argparse.Namespace, flags: str, scratch: Path) -> None:
    run = scratch / "run"
    metrics = scratch / "got.jsonl"
    import_flags = [args.folder / "source", run, "--model", args.folder / "model" / "config.json"]
    subprocess.run([args.flatshard, "checkpoint", "import", *import_flags], check=True)
    paths = ["--load", run, "--data-path", args.folder / "tokens.npy", "--metrics", metrics, "--no-save"]
    ranks = ["--device", "cpu", "--nproc-per-node", "2" if args.ranks == 3 else "3"]
    subprocess.run([args.flatshard, "train", *map(str, paths), *ranks, *flags.split()], check=True)
    wanted = read_lines(args.folder / "next.jsonl")
    got = [line for line in read_lines(metrics) if "grad_norm" in line]
    if [line["step"] for line in got] != [line["step"] for line in wanted]:
        sys.exit("the two runs do not hold the same steps")
    gaps = [abs(g[key] / w[key] - 1) for w, g in zip(wanted, got, strict=True) for key in ("loss", "grad_norm")]
    print(f"largest relative difference: {max(gaps):.2e}")
    sys.exit(0 if all(gap <= 1e-4 for gap in gaps) else 1)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("writer", choices=["fsdp2", "torchtitan", "megatron", "bin"])
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--architecture", choices=["llama", "qwen2", "qwen3", "qwen3_moe", "gpt2"], default="llama")
    parser.add_argument("--tied", action="store_true", help="the head is the embedding")
    parser.add_argument("--ranks", type=int, choices=[1, 2, 3, 6], default=2)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--flatshard", help="the command to compare with")
    parser.add_argument("--archive", type=Path, help="also pack the folder into this .tar.gz, as a fixture")
    args = parser.parse_args()
    if args.writer == "torchtitan" and (args.architecture != "llama" or args.tied):
        parser.error("the torchtitan model is an untied llama")
    return args


def main() -> None:
    args = parse_args()
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    args.folder.mkdir(parents=True)
    if args.writer == "bin":
        return write_bin(args.folder)
    make_config(args).save_pretrained(args.folder / "model")
    strides = np.random.default_rng(0).integers(1, 4, (SAVED_STEP + NEXT_STEPS) * BATCH * SEQ_LENGTH + 1)
    np.save(args.folder / "tokens.npy", (strides.cumsum() % VOCAB).astype(np.int32))
    flags = f"--no-shuffle --seq-length {SEQ_LENGTH} --global-batch-size {BATCH} --lr-decay-style constant"
    flags += f" --lr-warmup-iters 0 --train-iters {SAVED_STEP + NEXT_STEPS}"
    flags += " --moe-aux-loss-coeff 0" if args.architecture == "qwen3_moe" else ""
    (args.folder / "flags.txt").write_text(flags + "\n")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (args, f"{scratch}/rendezvous"), args.ranks)
        write_full_tensors(args, Path(scratch))
        if args.archive:
            with tarfile.open(args.archive, "w:gz") as archive:
                archive.add(args.folder, ".")
        if args.flatshard:
            compare_with_flatshard(args, flags, Path(scratch))


if __name__ == "__main__":
    main()
