//! Stress-tests one's own model: here an encoder that runs twice, a decoder, and a head tied to the embedding.
//!
//! `cargo run --release --example stress [REPLAY_TOKEN]`

use flatshard::testing::{Stress, check_schedule};
use flatshard::{Device, Init, ModelSpec, Options, Visit};

fn model() -> ModelSpec {
    let mut spec = ModelSpec::new();
    let init = Init::normal(0.02);
    let [embed, encoder, decoder, head] = ["embed", "encoder", "decoder", "head"].map(|name| spec.unit(name));
    spec.param(embed, "embed.weight", [101, 24], init);
    let qkv = ["q", "k", "v"].map(|name| spec.param(encoder, format!("encoder.{name}"), [24, 24], init));
    spec.adjacent(&qkv);
    spec.param(decoder, "decoder.weight", [24, 24], init);
    let norm = spec.param(decoder, "decoder.norm", [24], Init::constant(1.0));
    spec.freeze(norm);
    spec.opens(head, embed);
    let order = [embed, encoder, encoder, embed, decoder, head];
    spec.route(order.map(Visit::Forward).into_iter().chain(order.map(Visit::Backward).into_iter().rev()));
    spec
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let spec = model();
    let cpu = || Ok(Device::cpu_with_threads(1));

    // The job as it will really run, checked without running it.
    check_schedule(&spec, &Options::new().replicas(8).prefetch(2), 64, 2)?;
    println!("64 ranks: no race and no deadlock");

    // Random meshes, options and delays, against an unsharded reference.
    let stress = Stress::new(30).model(&spec);
    match std::env::args().nth(1) {
        Some(token) => stress.replay(&token)?.run(cpu)?,
        None => stress.run(cpu, |_| ())?,
    }
    println!("every gradient equals the reference's");
    Ok(())
}
