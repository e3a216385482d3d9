//! Tensor and context parallelism change no result. The reference is the same model on one CPU rank, which the other
//! tests check by finite differences.

use flatshard_collectives::World;
use flatshard_fsdp::{Fsdp, MeshAxis, ModelSpec, Options, Precision, Sgd, Transport};
use flatshard_kernels::{Device, Result, ops};
use flatshard_layers::{
    Activation, AttentionConfig, Batch, EmbeddingConfig, Gradients, Graph, LinearConfig, LmHeadConfig, MlpConfig,
    Model, ModelOptions, NormConfig, Pooling, RopeConfig, Rows, Shape, Value,
};

use crate::support::{Bench, Ends, Start, TOKENS, VOCAB, bilinear, gap, on_both_devices, options};

pub const HIDDEN: usize = 24;

pub type Layers<'a> = &'a (dyn Fn(&mut Graph, Start) -> Ends + Sync);

/// The tensor-parallel and the context-parallel size.
type Sizes = [usize; 2];

/// Each rank needs its own.
fn another(device: &Device) -> Result<Device> {
    if device.is_cuda() { Device::cuda(0) } else { Ok(Device::cpu_with_threads(1)) }
}

fn on_mesh<T: Send + PartialEq>(
    [tensor, context]: Sizes,
    model: &ModelOptions,
    engine: &Options,
    body: impl Fn(&World, &ModelOptions, Options) -> Result<T> + Sync,
) -> Result<T> {
    let model = model.clone().tensor_parallel(tensor).context_parallel(context);
    let engine = engine.clone().tensor_parallel(tensor).context_parallel(context);
    let outcomes = World::run_threads(tensor * context, |world| body(world, &model, engine.clone()));
    let mut outcomes = outcomes.into_iter().collect::<Result<Vec<_>>>()?;
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]), "ranks have different results");
    Ok(outcomes.swap_remove(0))
}

/// Each parameter's gradient, and the results.
pub fn run(
    device: &Device,
    sizes: Sizes,
    model: &ModelOptions,
    engine: &Options,
    layers: Layers,
) -> Result<Vec<Vec<f32>>> {
    on_mesh(sizes, model, engine, |world, model, engine| {
        let mut bench = Bench::in_world(world, &another(device)?, model, engine, HIDDEN, layers)?;
        // The second run finds what the first has left in the buffers.
        bench.run(true)?;
        let outcome = bench.run(true)?;
        let mut values = bench.gradients()?;
        let squares: f64 = values.concat().iter().map(|&value| f64::from(value).powi(2)).sum();
        assert!((outcome.grad_norm / squares.sqrt() - 1.0).abs() < 1e-5, "the norm does not count each element once");
        values.push(outcome.results);
        Ok(values)
    })
}

/// Transports and recomputation take turns.
fn check(device: &Device, meshes: &[Sizes], layers: Layers) -> Result<()> {
    let exact = run(&Device::cpu(), [1, 1], &options(), &Options::new(), layers)?;
    let length = exact.iter().flatten().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    for (index, &sizes) in meshes.iter().enumerate() {
        let model = options().recompute(index % 3 != 1).mlp_tokens_at_once(if index % 3 == 0 { 4 } else { 64 });
        let engine = Options::new().transport(Transport::ALL[index % 2]);
        for (number, (found, exact)) in run(device, sizes, &model, &engine, layers)?.iter().zip(&exact).enumerate() {
            // Such as the gradient of the keys' bias, which is zero but for rounding.
            let is_noise = found.iter().chain(exact).all(|&value| f64::from(value).abs() < 1e-6 * length);
            assert!(is_noise || gap(found, exact) < 2e-5, "{sizes:?}, value {number}: {}", gap(found, exact));
        }
    }
    Ok(())
}

/// A residual connection around a layer, and a unit after it so that it can be recomputed.
pub fn in_block(graph: &mut Graph, start: Start, layer: impl Fn(&mut Graph, Value) -> Value) -> Ends {
    let normed = graph.norm(start.x, &NormConfig::layer("norm", HIDDEN, 1e-5));
    let branch = layer(graph, normed);
    let branch = graph.dropout(branch, 0.2);
    let y = graph.add(start.x, branch);
    graph.unit("again");
    graph.tied(|graph| layer(graph, y)).into()
}

fn attention_on_any_share_of_the_heads(device: &Device) -> Result<()> {
    let plain =
        AttentionConfig::causal("attention", HIDDEN, 12).head_dim(4).rope(RopeConfig::new(100.0, 4)).dropout(0.2);
    let with_norms = |q: usize, k: usize| {
        plain.clone().num_kv_heads(4).qk_norm(NormConfig::rms("q_norm", q, 1e-5), NormConfig::rms("k_norm", k, 1e-5))
    };
    let mut fused = plain.clone().num_kv_heads(1);
    fused.qkv = LinearConfig::new("qkv", HIDDEN, 14 * 4);
    fused.window = Some(3);
    let mut transposed = AttentionConfig::bidirectional("attention", HIDDEN, 12);
    transposed.qkv = LinearConfig::new("qkv", HIDDEN, 3 * HIDDEN);
    transposed.qkv.transposed = true;
    transposed.out.transposed = true;
    for config in [plain.clone().num_kv_heads(3), with_norms(4, 4), with_norms(48, 16), fused, transposed] {
        let layers = |graph: &mut Graph, start| in_block(graph, start, |graph, x| graph.attention(x, &config));
        check(device, &[[2, 1], [3, 1], [1, 2], [2, 2], [1, 5], [4, 2]], &layers)?;
    }
    Ok(())
}

fn mlps_whose_width_need_not_divide(device: &Device) -> Result<()> {
    let swiglu = MlpConfig::gated("mlp", HIDDEN, 22, Activation::Silu);
    let mut one_gate_up = swiglu.clone().bias(false);
    one_gate_up.up = LinearConfig::new("gate_up", HIDDEN, 44).bias(false);
    let mut transposed = MlpConfig::new("mlp", HIDDEN, 22, Activation::Sigmoid);
    transposed.up.transposed = true;
    transposed.down.transposed = true;
    for config in [swiglu, one_gate_up, transposed] {
        let layers = |graph: &mut Graph, start| in_block(graph, start, |graph, x| graph.mlp(x, &config));
        check(device, &[[2, 2], [3, 1], [4, 1], [2, 1]], &layers)?;
    }
    Ok(())
}

fn parallel_linear_layers_with_elementwise_ones_between(device: &Device) -> Result<()> {
    check(device, &[[2, 1], [3, 1], [2, 2], [4, 1]], &|graph, start| {
        in_block(graph, start, |graph, x| {
            let gate = graph.column_parallel_linear(x, &LinearConfig::new("gate", HIDDEN, 14));
            let up = graph.column_parallel_linear(x, &LinearConfig::new("up", HIDDEN, 14).bias(false));
            let gate = graph.activation(gate, Activation::Sigmoid);
            let product = graph.multiply(gate, up);
            let product = graph.dropout(product, 0.3);
            let sum = graph.add(product, gate);
            graph.row_parallel_linear(sum, &LinearConfig::new("down", 14, HIDDEN))
        })
    })
}

fn embeddings_heads_pooling_and_layers_of_ones_own(device: &Device) -> Result<()> {
    check(device, &[[2, 1], [4, 1], [1, 3], [2, 2]], &|graph, start| {
        let mut table = EmbeddingConfig::new("words", VOCAB, HIDDEN);
        table.padding_idx = Some(5);
        let words = graph.embedding(start.tokens, &table);
        let positions = graph.positions();
        let positions = graph.embedding(positions, &EmbeddingConfig::new("positions", 6, HIDDEN));
        let turned = graph.rope(words, 4, &RopeConfig::new(100.0, 4));
        let x = graph.add(turned, positions);
        let x = bilinear(graph, "own", start.x, x);
        graph.unit("ends");
        let pooled = graph.pool(x, Pooling::Mean);
        let classes = graph.linear(pooled, &LinearConfig::new("classes", HIDDEN, 7));
        let losses = vec![
            (graph.lm_head(x, &LmHeadConfig::new("head", HIDDEN, VOCAB).tied_to("words")), x.shape(), true),
            (graph.cross_entropy(classes), classes.shape(), true),
            (graph.mse_loss(x), x.shape(), false),
        ];
        Ends { outputs: vec![pooled, x], losses }
    })
}

/// Each rank scales its own part of a tensor, so the roundings differ, but must be no larger.
fn fp8_is_as_near_to_fp32_as_on_one_rank(device: &Device) -> Result<()> {
    let layers = |graph: &mut Graph, start: Start| {
        let x = graph.attention(
            start.x,
            &AttentionConfig::causal("attention", HIDDEN, 4).head_dim(16).num_kv_heads(2).bias(false),
        );
        graph.unit("mlp");
        let x = graph.mlp(x, &MlpConfig::gated("mlp", HIDDEN, 70, Activation::Silu).bias(false));
        graph.unit("head");
        Ends {
            outputs: vec![x],
            losses: vec![(graph.lm_head(x, &LmHeadConfig::new("head", HIDDEN, 70)), x.shape(), true)],
        }
    };
    let exact = run(&Device::cpu(), [1, 1], &options(), &Options::new(), &layers)?.concat();
    let model = options().fp8(true).fp8_head(true).logits_at_once(300);
    let engine = Options::new().precision(Precision::Fp8);
    let usual = gap(&run(device, [1, 1], &model, &engine, &layers)?.concat(), &exact);
    for (sizes, recomputes) in [([2, 1], false), ([4, 1], true), ([2, 2], true)] {
        let model = model.clone().recompute(recomputes).mlp_tokens_at_once(6);
        let found = gap(&run(device, sizes, &model, &engine, &layers)?.concat(), &exact);
        assert!(found > 1e-3 && found <= 1.25 * usual, "{sizes:?}: {found}, and {usual} on one rank");
    }
    Ok(())
}

fn the_caller_sees_whole_logits_and_can_give_their_gradient(device: &Device) -> Result<()> {
    let run = |device: &Device, sizes: Sizes| {
        on_mesh(sizes, &options(), &Options::new(), |world, model, engine| {
            let mut spec = ModelSpec::new();
            let mut graph = Graph::new(&mut spec, model);
            graph.unit("all");
            let tokens = graph.ids("tokens", Rows::Tokens);
            let x = graph.embedding(tokens, &EmbeddingConfig::new("words", VOCAB, HIDDEN).init_std(1.0));
            let head = graph.lm_head(x, &LmHeadConfig::new("head", HIDDEN, VOCAB));
            let blueprint = graph.finish()?;
            let mut fsdp =
                Fsdp::builder(spec).options(engine).optimizer(Sgd::new(1.0)).build(world, &another(device)?)?;
            let model = Model::new(blueprint, &fsdp)?;

            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            let batch = Batch::new(2, 5).ids(tokens, &TOKENS);
            let mut values = model.forward_with_logits(&mut pass, &batch, head, |logits| {
                logits.chunks().chain(std::iter::once(8..10)).map(|rows| logits.read(rows)).collect::<Result<Vec<_>>>()
            })?;
            let gradients = Gradients::new().of_logits(head, |unit, _, logits| ops::scale(unit.stream(), logits, 2.0));
            model.backward(&mut pass, gradients)?;
            step.finish(10)?;
            for param in fsdp.spec().params() {
                values.push(fsdp.read_main_grad(param.id())?);
            }
            Ok(values.concat())
        })
    };
    let exact = run(&Device::cpu(), [1, 1])?;
    for sizes in [[3, 1], [1, 2], [2, 2]] {
        assert!(gap(&run(device, sizes)?, &exact) < 1e-5, "{sizes:?}");
    }
    Ok(())
}

on_both_devices!(
    attention_on_any_share_of_the_heads,
    mlps_whose_width_need_not_divide,
    parallel_linear_layers_with_elementwise_ones_between,
    embeddings_heads_pooling_and_layers_of_ones_own,
    fp8_is_as_near_to_fp32_as_on_one_rank,
    the_caller_sees_whole_logits_and_can_give_their_gradient,
);

fn error_of(sizes: Sizes, layers: Layers) -> String {
    run(&Device::cpu(), sizes, &options(), &Options::new(), layers).unwrap_err().to_string()
}

#[test]
fn heads_that_do_not_divide_are_refused_with_the_sizes_that_work() {
    let error =
        error_of([4, 1], &|graph, start| graph.attention(start.x, &AttentionConfig::causal("a", HIDDEN, 6)).into());
    assert!(error.contains("6 query heads") && error.contains("1, 2, 3, 6"), "{error}");
}

#[test]
fn a_split_value_is_refused_where_it_cannot_go_even_on_one_rank() {
    let column = LinearConfig::new("up", HIDDEN, HIDDEN);
    let mistakes: [Layers; 3] = [
        &|graph, start| graph.column_parallel_linear(start.x, &column).into(),
        &|graph, start| {
            let split = graph.column_parallel_linear(start.x, &column);
            graph.softmax(split).into()
        },
        &|graph, start| {
            let split = graph.column_parallel_linear(start.x, &column);
            graph.add(start.x, split).into()
        },
    ];
    for layers in mistakes {
        assert!(error_of([1, 1], layers).contains("give it to `row_parallel_linear`"));
    }
    let row = LinearConfig::new("down", HIDDEN, HIDDEN);
    assert!(error_of([1, 1], &|graph, start| graph.row_parallel_linear(start.x, &row).into()).contains("is not cut"));
    let merged = LinearConfig::merged(HIDDEN, [("gate", 4), ("up", 4)]);
    let error = error_of([1, 1], &|graph, start| graph.column_parallel_linear(start.x, &merged).into());
    assert!(error.contains("gate is merged"), "{error}");
}

fn regression(world: &World, model: &ModelOptions, engine: Options, [input, weight]: [f32; 2]) -> Result<u64> {
    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, model);
    graph.unit("all");
    let x = graph.input("x", Shape::tokens(4));
    let y = graph.mlp(x, &MlpConfig::new("mlp", 4, 8, Activation::Gelu));
    let loss = graph.mse_loss(y);
    let blueprint = graph.finish()?;
    let mut fsdp =
        Fsdp::builder(spec).options(engine).optimizer(Sgd::new(1.0)).build(world, &Device::cpu_with_threads(1))?;
    let model = Model::new(blueprint, &fsdp)?;
    assert_eq!(fsdp.mesh().index(MeshAxis::Tensor), world.rank());
    let mut step = fsdp.step(1)?;
    let mut pass = step.micro_batch()?;
    model.forward(&mut pass, &Batch::new(1, 3).input(x, &[input; 12]).targets(loss, &[1.0; 12]))?;
    model.backward(&mut pass, Gradients::new().of_losses(loss, &[weight; 3]))?;
    Ok(step.finish(3)?.tokens())
}

#[test]
fn ranks_that_share_a_micro_batch_must_be_given_the_same() {
    let run = |input: fn(usize) -> [f32; 2]| {
        on_mesh([2, 1], &options(), &Options::new(), |world, model, engine| {
            regression(world, model, engine, input(world.rank()))
        })
    };
    assert_eq!(run(|_| [0.0; 2]).unwrap(), 3);
    assert!(run(|rank| [rank as f32, 1.0]).unwrap_err().to_string().contains("data_parallel_rank"));
    assert!(run(|rank| [1.0, rank as f32]).unwrap_err().to_string().contains("gradients"));
}

#[test]
fn the_model_and_the_engine_must_have_one_mesh() {
    let outcome = on_mesh([2, 1], &options(), &Options::new(), |world, _, engine| {
        regression(world, &options(), engine, [0.0; 2])
    });
    assert!(outcome.unwrap_err().to_string().contains("ModelOptions::tensor_parallel"));
}
