//! A Llama from the public layers, beside the stock one: they must learn alike, and it prints how fast each is.
//!
//! `cargo run --release --example llama` trains a small one on the CPU, and `… llama 1b` Llama 3.2 1B's shape on a GPU.

use std::time::Instant;

use flatshard::models::{self, Config, LanguageModel};
use flatshard::nn::*;
use flatshard::{AdamW, Device, Error, Fsdp, MicroBatch, ModelSpec, Options, Precision, Result, World};

const MICRO_BATCHES: usize = 4;
const SEQUENCES: usize = 4;

#[derive(Clone, Copy)]
struct Size {
    vocab: usize,
    hidden: usize,
    intermediate: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
    length: usize,
}

const SMALL: Size = Size { vocab: 64, hidden: 32, intermediate: 64, layers: 2, heads: 4, kv_heads: 2, length: 16 };
const ONE_B: Size =
    Size { vocab: 128_256, hidden: 2048, intermediate: 8192, layers: 16, heads: 32, kv_heads: 8, length: 2048 };

/// Returns the input and the loss.
fn llama(graph: &mut Graph, size: Size) -> (Ids, Loss) {
    let norm = |name| NormConfig::rms(name, size.hidden, 1e-5);
    let rope = RopeConfig::new(500_000.0, size.hidden / size.heads);
    let attention = AttentionConfig::causal("self_attn", size.hidden, size.heads).num_kv_heads(size.kv_heads);
    let attention = attention.rope(rope).bias(false);
    let mlp = MlpConfig::gated("mlp", size.hidden, size.intermediate, Activation::Silu).bias(false);

    graph.unit("embedding");
    let tokens = graph.ids("tokens", Rows::Tokens);
    let mut x = graph.embedding(tokens, &EmbeddingConfig::new("model.embed_tokens", size.vocab, size.hidden));
    for index in 0..size.layers {
        graph.unit(format!("layers.{index}"));
        graph.prefix(format!("model.layers.{index}"));
        let normed = graph.norm(x, &norm("input_layernorm"));
        let attended = graph.attention(normed, &attention);
        x = graph.add(x, attended);
        let normed = graph.norm(x, &norm("post_attention_layernorm"));
        let transformed = graph.mlp(normed, &mlp);
        x = graph.add(x, transformed);
    }
    graph.unit("head");
    x = graph.norm(x, &norm("model.norm"));
    (tokens, graph.lm_head(x, &LmHeadConfig::new("lm_head", size.hidden, size.vocab).tied_to("model.embed_tokens")))
}

fn stock_config(size: Size) -> Result<Config> {
    let Size { vocab, hidden, intermediate, layers, heads, kv_heads, .. } = size;
    Config::from_json(&format!(
        r#"{{"model_type": "llama", "vocab_size": {vocab}, "hidden_size": {hidden}, "intermediate_size": {intermediate},
            "num_hidden_layers": {layers}, "num_attention_heads": {heads}, "num_key_value_heads": {kv_heads},
            "rms_norm_eps": 1e-5, "rope_theta": 500000, "tie_word_embeddings": true}}"#
    ))
}

/// Makes three steps. Returns their seconds, and the last one's loss.
fn time(fsdp: &mut Fsdp, tokens: usize, train: impl Fn(&mut MicroBatch) -> Result<()>) -> Result<(f64, f64)> {
    let begun = Instant::now();
    let mut loss = f64::NAN;
    for _ in 0..3 {
        let mut step = fsdp.step(MICRO_BATCHES)?;
        for _ in 0..MICRO_BATCHES {
            train(&mut step.micro_batch()?)?;
        }
        loss = step.finish((MICRO_BATCHES * tokens) as u64)?.loss();
    }
    fsdp.synchronize()?;
    Ok((begun.elapsed().as_secs_f64(), loss))
}

fn main() -> Result<()> {
    let (size, device, precision) = match std::env::args().nth(1).as_deref() {
        None => (SMALL, Device::cpu(), Precision::Fp32),
        Some("1b") => (ONE_B, Device::cuda(0)?, Precision::Bf16),
        Some(other) => return Err(Error::caller(format_args!("the only other size is 1b, not {other:?}"))),
    };
    let world = World::alone();
    let options = ModelOptions::new(SEQUENCES, size.length);
    let engine = Options::new().precision(precision);
    let build = |spec| Fsdp::builder(spec).options(engine.clone()).optimizer(AdamW::new(1e-4)).build(&world, &device);

    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &options);
    let (input, loss) = llama(&mut graph, size);
    let blueprint = graph.finish()?;
    let mut own_fsdp = build(spec)?;
    let own = Model::new(blueprint, &own_fsdp)?;

    let mut spec = ModelSpec::new();
    let blueprint = models::Blueprint::new(&mut spec, &stock_config(size)?, &options)?;
    let mut stock_fsdp = build(spec)?;
    let stock = LanguageModel::new(blueprint, &stock_fsdp)?;

    let count = SEQUENCES * size.length;
    let text = Vec::from_iter((0..=count).map(|place| (place * place % 65_521 % size.vocab) as u32));
    let tokens = &text[..count];
    let targets = &text[1..];
    let own_batch = Batch::new(SEQUENCES, size.length).ids(input, tokens).labels(loss, targets);
    let stock_batch = models::Batch::new(size.length, tokens, targets);
    // The first round also compiles kernels.
    for round in 0..5 {
        let (own_seconds, own_loss) = time(&mut own_fsdp, count, |pass| own.train(pass, &own_batch))?;
        let (stock_seconds, stock_loss) = time(&mut stock_fsdp, count, |pass| stock.train(pass, stock_batch))?;
        if own_loss != stock_loss {
            return Err(Error::caller(format_args!("the loss is {own_loss}, and the stock model's {stock_loss}")));
        }
        let speed = (3 * MICRO_BATCHES * count) as f64 / own_seconds;
        let ratio = stock_seconds / own_seconds;
        println!("round {round}  loss {own_loss:.4}  {speed:.0} tokens/s, {ratio:.3} times the stock model's");
    }
    Ok(())
}
