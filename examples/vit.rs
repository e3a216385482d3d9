//! A vision transformer with dropout, from `nn` alone. It learns which way the stripes of an image run.
//!
//! `cargo run --release --example vit [DROPOUT [STEPS [EXPORT_FOLDER]]]`, alone or under any launcher

use std::process::ExitCode;

use flatshard::nn::*;
use flatshard::{AdamW, Device, Error, Export, Fsdp, ModelSpec, Result, World};

/// An image is 4 × 4 patches of 4 × 4 pixels.
const PATCHES: usize = 16;
const PIXELS: usize = 16;
const HIDDEN: usize = 32;
const CLASSES: usize = 4;
const MICRO_BATCH_SIZE: usize = 4;
const MICRO_BATCHES: usize = 4;

/// Returns the input and the loss.
fn vit(graph: &mut Graph, dropout: f32) -> (Value, Loss) {
    graph.unit("embedding");
    let patches = graph.input("patches", Shape::tokens(PIXELS));
    let of_patches = graph.linear(patches, &LinearConfig::new("patch_embedding", PIXELS, HIDDEN));
    let positions = graph.positions();
    let of_positions = graph.embedding(positions, &EmbeddingConfig::new("position_embedding", PATCHES, HIDDEN));
    let mut x = graph.add(of_patches, of_positions);
    x = graph.dropout(x, dropout);
    for index in 0..2 {
        graph.unit(format!("blocks.{index}"));
        graph.prefix(format!("blocks.{index}"));
        let mut branch = graph.norm(x, &NormConfig::layer("norm1", HIDDEN, 1e-5));
        branch = graph.attention(branch, &AttentionConfig::bidirectional("attention", HIDDEN, 4).dropout(dropout));
        branch = graph.dropout(branch, dropout);
        x = graph.add(x, branch);
        branch = graph.norm(x, &NormConfig::layer("norm2", HIDDEN, 1e-5));
        branch = graph.mlp(branch, &MlpConfig::new("mlp", HIDDEN, 4 * HIDDEN, Activation::Gelu));
        branch = graph.dropout(branch, dropout);
        x = graph.add(x, branch);
    }
    graph.unit("head");
    x = graph.norm(x, &NormConfig::layer("norm", HIDDEN, 1e-5));
    x = graph.pool(x, Pooling::Mean);
    let logits = graph.linear(x, &LinearConfig::new("classifier", HIDDEN, CLASSES));
    (patches, graph.cross_entropy(logits))
}

/// Patch by patch. Its class decides the stripes' angle, and its number their phase.
fn image(number: usize) -> impl Iterator<Item = f32> {
    let angle = (number % CLASSES) as f64 * std::f64::consts::FRAC_PI_4;
    (0..PATCHES * PIXELS).map(move |index| {
        let row = index / 64 * 4 + index / 4 % 4;
        let column = index / 16 % 4 * 4 + index % 4;
        (row as f64 * angle.sin() + column as f64 * angle.cos() + number as f64).sin() as f32
    })
}

fn train(world: &World) -> Result<()> {
    let argument = |index| std::env::args().nth(index);
    let dropout: f32 = argument(1).map_or(Ok(0.1), |text| text.parse()).map_err(Error::caller)?;
    let steps: usize = argument(2).map_or(Ok(60), |text| text.parse()).map_err(Error::caller)?;

    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &ModelOptions::new(MICRO_BATCH_SIZE, PATCHES));
    let (patches, loss) = vit(&mut graph, dropout);
    let blueprint = graph.finish()?;
    let mut fsdp = Fsdp::builder(spec).optimizer(AdamW::new(3e-3)).build(world, &Device::cpu())?;
    let model = Model::new(blueprint, &fsdp)?;

    for number in 1..=steps {
        let own = Vec::from_iter((world.rank()..MICRO_BATCHES).step_by(world.size()));
        let mut step = fsdp.step(own.len())?;
        for index in &own {
            let first = (number * MICRO_BATCHES + index) * MICRO_BATCH_SIZE;
            let pixels = Vec::from_iter((first..first + MICRO_BATCH_SIZE).flat_map(image));
            let labels = Vec::from_iter((first..first + MICRO_BATCH_SIZE).map(|image| (image % CLASSES) as u32));
            let batch = Batch::new(MICRO_BATCH_SIZE, PATCHES).input(patches, &pixels).labels(loss, &labels);
            model.train(&mut step.micro_batch()?, &batch)?;
        }
        let report = step.finish((own.len() * MICRO_BATCH_SIZE) as u64)?;
        if world.rank() == 0 {
            println!(r#"{{"step": {number}, "loss": {}, "grad_norm": {}}}"#, report.loss(), report.grad_norm());
        }
    }
    argument(3).map_or(Ok(()), |folder| Export::new().write(&fsdp, folder))
}

fn main() -> ExitCode {
    World::run(None, train)
}
