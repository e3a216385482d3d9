//! A model of one's own on four ranks: two tensor-parallel pairs, each of which takes half of the data. It learns to add
//! two digits modulo 10, and does just what one rank does.
//!
//! `cargo run --release --example tensor_parallel`

use flatshard::nn::{Activation, Batch, EmbeddingConfig, Graph, LinearConfig, Model, ModelOptions, NormConfig, Rows};
use flatshard::{AdamW, Device, Error, Fsdp, ModelSpec, Options, Result, World};

const SUMS: usize = 100;
const HIDDEN: usize = 32;
const STEPS: usize = 80;

/// Returns each step's loss and gradient norm.
fn train(world: &World, tensor_parallel: usize) -> Result<Vec<[f64; 2]>> {
    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &ModelOptions::new(SUMS, 1).tensor_parallel(tensor_parallel));
    graph.unit("digits");
    let digits = ["left", "right"].map(|name| graph.ids(name, Rows::Tokens));
    let left = graph.embedding(digits[0], &EmbeddingConfig::new("left", 10, HIDDEN).init_std(1.0));
    let right = graph.embedding(digits[1], &EmbeddingConfig::new("right", 10, HIDDEN).init_std(1.0));
    let x = graph.add(left, right);

    // Each rank of a pair normalises half of the tokens, and has half of each matrix.
    graph.unit("mlp");
    let x = graph.norm(x, &NormConfig::layer("norm", HIDDEN, 1e-5));
    let x = graph.column_parallel_linear(x, &LinearConfig::new("up", HIDDEN, 127).init_std(0.2));
    let x = graph.activation(x, Activation::Gelu);
    let x = graph.row_parallel_linear(x, &LinearConfig::new("down", 127, HIDDEN).init_std(0.1));
    let logits = graph.linear(x, &LinearConfig::new("classes", HIDDEN, 10));
    let loss = graph.cross_entropy(logits);
    let blueprint = graph.finish()?;

    let builder = Fsdp::builder(spec).options(Options::new().tensor_parallel(tensor_parallel));
    let mut fsdp = builder.optimizer(AdamW::new(0.01)).build(world, &Device::cpu_with_threads(1))?;
    let model = Model::new(blueprint, &fsdp)?;

    // Both ranks of a pair take the same sums, and count them all.
    let mesh = fsdp.mesh();
    let mine = (mesh.data_parallel_rank() as u32..SUMS as u32).step_by(mesh.data_parallel_size());
    let (left, right): (Vec<u32>, Vec<u32>) = mine.map(|pair| (pair / 10, pair % 10)).unzip();
    let labels = Vec::from_iter(left.iter().zip(&right).map(|(left, right)| (left + right) % 10));
    let batch = Batch::new(labels.len(), 1).ids(digits[0], &left).ids(digits[1], &right).labels(loss, &labels);

    let mut history = Vec::new();
    for _ in 0..STEPS {
        let mut step = fsdp.step(1)?;
        model.train(&mut step.micro_batch()?, &batch)?;
        let report = step.finish(labels.len() as u64)?;
        history.push([report.loss(), report.grad_norm()]);
    }
    Ok(history)
}

fn main() -> Result<()> {
    let alone = train(&World::alone(), 1)?;
    let together = World::run_threads(4, |world| train(world, 2)).swap_remove(0)?;
    for step in [0, 9, STEPS - 1] {
        println!("step {:2}  loss {:.5} on four ranks, and {:.5} on one", step + 1, together[step][0], alone[step][0]);
    }
    let agree = alone[..10].as_flattened().iter().zip(together.as_flattened()).all(|(a, b)| (a - b).abs() < 1e-4 * a);
    if agree && together[STEPS - 1][0] < 0.1 {
        Ok(())
    } else {
        Err(Error::caller("the ranks differ, or did not learn"))
    }
}
