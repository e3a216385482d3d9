//! Wrong graphs, batches and calls get an error that says what to do.

use flatshard_collectives::World;
use flatshard_fsdp::{Fsdp, MicroBatch, ModelSpec, Options, Precision, Sgd};
use flatshard_kernels::{Device, Result};
use flatshard_layers::{
    Activation, AttentionConfig, Batch, EmbeddingConfig, Gradients, Graph, Ids, LinearConfig, LmHeadConfig, Lora, Loss,
    MlpConfig, Model, ModelOptions, NormConfig, Pooling, RopeConfig, Rows, Shape, Value,
};

fn foreign_value() -> Value {
    Graph::new(&mut ModelSpec::new(), &ModelOptions::new(1, 1)).input("x", Shape::tokens(8))
}

#[test]
fn a_wrong_graph_is_refused_when_it_is_finished() {
    type Mistake = fn(&mut Graph, Value) -> Value;
    let cases: [(Mistake, &str); 19] = [
        (
            |graph, x| graph.linear(x, &LinearConfig::new("fc", 7, 3)),
            "in unit block: fc takes 7 columns, and is given 8",
        ),
        (|graph, x| graph.linear(x, &LinearConfig::new("fc", 8, 0)), "must be from 1"),
        (|graph, x| graph.linear(x, &LinearConfig::new("fc", 8, usize::MAX)), "must be from 1"),
        (|graph, x| graph.norm(x, &NormConfig::rms("norm", 0, 1e-5)), "groups of 0 columns"),
        (|graph, x| graph.attention(x, &AttentionConfig::causal("attn", 8, 0)), "number of heads"),
        (|graph, x| graph.attention(x, &AttentionConfig::causal("attn", 8, 3)), "a multiple of the heads"),
        (|graph, x| graph.attention(x, &AttentionConfig::causal("attn", 8, 4).num_kv_heads(0)), "not a multiple of 0"),
        (|graph, x| graph.attention(x, &AttentionConfig::causal("attn", 8, 2).dropout(f32::NAN)), "from 0 to 1"),
        (|graph, x| graph.rope(x, 4, &RopeConfig::new(1e4, 6)), "cannot turn 6"),
        (|graph, x| graph.mlp(x, &MlpConfig::new("mlp", 6, 8, Activation::Relu)), "mlp.fc1 takes 6 columns"),
        (|graph, x| graph.slice_cols(x, 4..9), "[tokens, 8] has no columns 4..9"),
        (|graph, x| graph.add(x, foreign_value()), "another graph"),
        (|_, x| x, "has no result"),
        (|graph, x| graph.linear(x, &LinearConfig::merged(8, [("fc", 1), ("fc", 1)])), "within `Graph::tied`"),
        (|graph, x| graph.tied(|graph| graph.linear(x, &LinearConfig::new("fc", 8, 1))), "no earlier parameter"),
        (
            |graph, x| {
                let pooled = graph.pool(x, Pooling::Mean);
                graph.add(x, pooled)
            },
            "cannot add [tokens, 8] and [samples, 8]",
        ),
        (
            |graph, _| {
                let positions = graph.positions();
                graph.embedding(positions, &EmbeddingConfig::new("pos", 3, 8))
            },
            "pos has 3 positions, too few for a sequence length of 4",
        ),
        (
            |graph, _| {
                let tokens = graph.ids("tokens", Rows::Tokens);
                graph.embedding(tokens, &EmbeddingConfig::new("table", 3, 8).padding_idx(3))
            },
            "table has 3 rows, so its padding_idx cannot be 3",
        ),
        (
            |graph, x| {
                graph.lm_head(x, &LmHeadConfig::new("head", 8, 5).tied_to("table"));
                x
            },
            "no earlier parameter is called table.weight",
        ),
    ];
    for (layers, want) in cases {
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, &ModelOptions::new(2, 4));
        graph.unit("block");
        let x = graph.input("x", Shape::tokens(8));
        let y = layers(&mut graph, x);
        graph.output(y);
        let error = graph.finish().unwrap_err().to_string();
        assert!(error.contains(want), "{error}");
    }
}

struct Parts {
    model: Model,
    tokens: Ids,
    hidden: Value,
    logits: Value,
    loss: Loss,
}

impl Parts {
    fn batch(&self) -> Batch<'static> {
        Batch::new(1, 3).ids(self.tokens, &[1, 2, 3])
    }

    fn backward(&self, pass: &mut MicroBatch, gradients: Gradients) -> Result<()> {
        self.model.forward(pass, &self.batch())?;
        self.model.backward(pass, gradients)
    }
}

fn error_of(call: fn(&Parts, &mut MicroBatch) -> Result<()>) -> Result<String> {
    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &ModelOptions::new(2, 4));
    graph.unit("all");
    let tokens = graph.ids("tokens", Rows::Tokens);
    let hidden = graph.embedding(tokens, &EmbeddingConfig::new("table", 5, 2));
    let logits = graph.pool(hidden, Pooling::Last);
    graph.output(logits);
    let loss = graph.cross_entropy(logits);
    let blueprint = graph.finish()?;
    let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(0.0)).build(&World::alone(), &Device::cpu_with_threads(1))?;
    let parts = Parts { model: Model::new(blueprint, &fsdp)?, tokens, hidden, logits, loss };
    let mut step = fsdp.step(1)?;
    Ok(call(&parts, &mut step.micro_batch()?).unwrap_err().to_string())
}

#[test]
fn a_wrong_batch_or_call_is_refused() -> Result<()> {
    type Mistake = fn(&Parts, &mut MicroBatch) -> Result<()>;
    let cases: [(Mistake, &str); 21] = [
        (|it, pass| it.model.train(pass, &it.batch()), "no labels; give them with `Batch::labels`"),
        (
            |it, pass| it.model.train(pass, &it.batch().labels(it.loss, &[2])),
            "the labels hold 2, and the model takes only 0 to 1",
        ),
        (|it, pass| it.model.train(pass, &it.batch().labels(it.loss, &[0; 3])), "needs 1 x 1 labels, and has 3"),
        (|it, pass| it.model.train(pass, &it.batch().targets(it.loss, &[0.0])), "with `Batch::labels`"),
        (|it, pass| it.model.forward(pass, &Batch::new(1, 3)), "no tokens; give them with `Batch::ids`"),
        (|it, pass| it.model.forward(pass, &Batch::new(1, 1).ids(it.tokens, &[5])), "the tokens hold 5"),
        (|it, pass| it.model.forward(pass, &Batch::new(0, 3)), "is empty"),
        (|it, pass| it.model.forward(pass, &Batch::new(usize::MAX, 3)), "exceeds the 2 x 4"),
        (|it, pass| it.model.forward(pass, &it.batch().packed(&[0; 3])), "raise `ModelOptions::samples`"),
        (|it, pass| it.model.forward(pass, &it.batch().attention_mask(&[true, false, true])), "in the middle"),
        (|it, pass| it.model.forward(pass, &it.batch().sample_ids(&[1, 2])), "1 samples and 2 sample ids"),
        (|it, pass| it.model.forward(pass, &it.batch().input(it.hidden, &[0.0; 6])), "which is no input"),
        (|it, pass| it.model.forward_with_logits(pass, &it.batch(), it.loss, |_| Ok(())), "`Graph::lm_head`"),
        (|it, pass| (0..2).try_for_each(|_| it.model.forward(pass, &it.batch())), "`Step::micro_batch` for each"),
        (|it, _| it.model.read(it.logits).map(drop), "before a forward pass"),
        (|it, _| it.model.read(it.hidden).map(drop), "mark it with `Graph::output`"),
        (|it, pass| it.model.backward(pass, Gradients::new().loss(it.loss)), "must follow forward"),
        (|it, pass| it.backward(pass, Gradients::new()), "skip_backward"),
        (|it, pass| it.backward(pass, Gradients::new().loss(it.loss)), "no labels"),
        (|it, pass| it.backward(pass, Gradients::new().of_output(it.logits, &[1.0])), "1 x 2 elements"),
        (
            |it, pass| {
                it.backward(pass, Gradients::new().of_output(it.logits, &[1.0; 2]))?;
                it.model.backward(pass, Gradients::new().of_output(it.logits, &[1.0; 2]))
            },
            "once in each micro-batch",
        ),
    ];
    for (call, want) in cases {
        let error = error_of(call)?;
        assert!(error.contains(want), "{error} lacks {want}");
    }
    Ok(())
}

#[test]
fn an_engine_in_fp8_refuses_a_model_that_has_not_said_whether_to_use_it() -> Result<()> {
    let room = ModelOptions::new(1, 16);
    for (options, is_accepted) in [(room.clone(), false), (room.clone().fp8(false), true), (room.fp8(true), true)] {
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, &options);
        graph.unit("all");
        let x = graph.input("x", Shape::tokens(16));
        let y = graph.linear(x, &LinearConfig::new("fc", 16, 16));
        graph.output(y);
        let blueprint = graph.finish()?;
        let builder = Fsdp::builder(spec).options(Options::new().precision(Precision::Fp8)).optimizer(Sgd::new(0.0));
        let fsdp = builder.build(&World::alone(), &Device::cpu_with_threads(1))?;
        assert_eq!(Model::new(blueprint, &fsdp).is_ok(), is_accepted);
    }
    Ok(())
}

#[test]
fn ranks_whose_layers_differ_in_no_shape_are_refused() {
    type Layers = fn(&mut Graph, Value, usize) -> Value;
    let mlp: Layers =
        |graph, x, rank| graph.mlp(x, &MlpConfig::new("mlp", 8, 8, [Activation::Gelu, Activation::Relu][rank]));
    let cases: [(Layers, [f64; 2], &str); 4] = [
        (mlp, [2.0, 2.0], "activation: Relu"),
        (|graph, x, rank| graph.dropout(x, [0.0, 0.5][rank]), [2.0, 2.0], "is 0.0 and 0.5"),
        (|graph, x, rank| graph.rope(x, 4, &RopeConfig::new([1e4, 1e6][rank], 4)), [2.0, 2.0], "1000000"),
        (|_, x, _| x, [2.0, 8.0], "alpha: 8.0"),
    ];
    for (layers, alphas, difference) in cases {
        let outcomes = World::run_threads(2, |world| {
            let mut spec = ModelSpec::new();
            let lora = Lora::new(2).alpha(alphas[world.rank()]);
            let mut graph = Graph::new(&mut spec, &ModelOptions::new(1, 1).lora(lora));
            graph.unit("all");
            let x = graph.input("x", Shape::tokens(8));
            let x = layers(&mut graph, x, world.rank());
            let y = graph.linear(x, &LinearConfig::new("fc", 8, 8));
            graph.mse_loss(y);
            graph.finish()?;
            Fsdp::builder(spec).build(world, &Device::cpu_with_threads(1)).map(drop)
        });
        let error = outcomes[0].clone().unwrap_err().to_string();
        assert!(error.contains(difference) && error.len() < 400, "{error}");
    }
}
