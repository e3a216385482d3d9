//! The passes of generation: some samples get their next token, and some prompts go into the key-value cache.
//!
//! Note [Generation has a graph of its own]
//! It has the same layers on the same weights as the model's first graph, and keeps nothing for a backward pass. So its
//! buffers are few, and all of the first graph's memory is free for them, for the cache and for the gathered weights.

use std::collections::HashMap;

use flatshard_fsdp::generation::Gathered;
use flatshard_fsdp::{Fsdp, MeshAxis, ModelSpec, Unit};
use flatshard_kernels::ops::{self, Draw, IGNORED, Sampler, TokenSpan};
use flatshard_kernels::{Error, Replay, Result, Stream, View, ensure};

use super::forward::{Run, run_layer};
use crate::batch::{Data, InputKind, Layout, Padding, cut_span, upload_spans};
use crate::buffer::{Buffer, Buffers};
use crate::builder::U32;
use crate::context::{Context, Extent};
use crate::graph::node::Work;
use crate::graph::{Blueprint, Graph};
use crate::layers::head::Head;
use crate::layers::loss::{LossKind, LossLayer};
use crate::options::{GenerationRoom, ModelOptions};

/// How many tokens a sample may ban beyond one for each of its own.
const EXTRA_BANS: usize = 4096;

/// The next tokens of one sample or prompt, and where in the cache that lies. See [`TokenSpan`].
#[derive(Clone, Copy, Debug)]
pub struct TokenRun<'a> {
    /// They go into the cache.
    pub tokens: &'a [u32],
    /// How many came before them.
    pub position: usize,
    /// The tokens that the whole sample has so far, which LongRoPE goes by.
    pub length: usize,
    /// The first row and the tokens of the prompt that it shares.
    pub shared: [usize; 2],
    /// The first row of its own.
    pub own_start: usize,
}

/// A sample that is to get a token.
#[derive(Clone, Debug)]
pub struct NextToken<'a> {
    /// Its latest token.
    pub run: TokenRun<'a>,
    /// Random bits.
    pub key: u64,
    /// The tokens that get the repetition penalty.
    pub penalised: &'a [u32],
    /// Those that it cannot draw.
    pub banned: Vec<u32>,
}

/// A [`Decoder`] that is declared and has no memory yet.
#[derive(Debug)]
pub struct DecoderBlueprint {
    graph: Blueprint,
    room: GenerationRoom,
    /// `[samples, words]`: a [`Draw`] for each.
    draws: Buffer,
    /// The tokens that those name.
    marked: Buffer,
    workspace: Buffer,
}

impl DecoderBlueprint {
    /// `None` if the `first` graph's options have no generation. `add_layers` must add the same layers again: a language
    /// model with causal attention and a head.
    pub fn new(
        spec: &mut ModelSpec,
        first: &Blueprint,
        vocab_size: usize,
        add_layers: impl FnOnce(&mut Graph) -> Result<()>,
    ) -> Result<Option<Self>> {
        let Some(mut room) = first.options.generation else { return Ok(None) };
        room.samples = room.samples.min(first.options.tokens());
        let logits_at_once = Some(room.samples.saturating_mul(vocab_size));
        let options = ModelOptions { forward_only: true, fp8_head: false, logits_at_once, ..first.options.clone() };
        let mut graph = Graph::new(spec, &options);
        let builder = graph.builder();
        builder.follow(&first.as_first_graph, &first.parameters);
        let draws = builder.scratch_of("draws", U32, room.samples, Draw::WORDS);
        let marked = builder.scratch_of("marked tokens", U32, room.samples, 2 * options.seq_length + EXTRA_BANS);
        let workspace =
            builder.scratch_of("sampling workspace", U32, room.samples, Sampler::workspace_cols(vocab_size));
        add_layers(&mut graph)?;
        Ok(Some(Self { graph: graph.finish()?, room, draws, marked, workspace }))
    }
}

/// A language model that generates, on the engine.
#[derive(Debug)]
pub struct Decoder {
    blueprint: DecoderBlueprint,
    buffers: Buffers,
}

impl Decoder {
    /// Joins it to the engine that was built from the spec in which it is declared.
    pub fn new(blueprint: DecoderBlueprint, fsdp: &Fsdp) -> Result<Self> {
        let buffers = Buffers::new(&blueprint.graph.activations, fsdp)?;
        blueprint.graph.ropes.initialise(fsdp.device().stream(), &buffers)?;
        Ok(Self { blueprint, buffers })
    }

    /// What it has memory for.
    pub fn room(&self) -> GenerationRoom {
        self.blueprint.room
    }

    /// Those that it was declared with. A pass takes the tokens of a micro-batch, and a sample those of a sequence.
    pub fn options(&self) -> &ModelOptions {
        &self.blueprint.graph.options
    }

    /// The lengths after which what the cache holds of a sample is no longer right.
    pub fn lengths_that_void_the_cache(&self) -> impl Iterator<Item = usize> {
        self.blueprint.graph.ropes.short_lengths()
    }

    /// Starts one generation. The weights must stay the same throughout.
    pub fn start(&self, sampler: Sampler) -> Decoding<'_> {
        Decoding { decoder: self, sampler, replays: HashMap::new() }
    }
}

/// The passes of one generation.
pub struct Decoding<'a> {
    decoder: &'a Decoder,
    sampler: Sampler,
    /// Those without prompts, by their rows.
    replays: HashMap<usize, Replay>,
}

/// What a pass has in each row.
#[derive(Default)]
struct PassRows {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    lengths: Vec<u32>,
    spans: Vec<TokenSpan>,
}

impl PassRows {
    fn push(&mut self, run: &TokenRun, stores: bool) {
        let position = run.position as u32;
        let tokens = run.tokens.len() as u32;
        self.spans.extend(cut_span(TokenSpan {
            row: self.tokens.len() as u32,
            tokens,
            position,
            cached: position,
            shared_start: run.shared[0] as u32,
            shared_tokens: run.shared[1] as u32,
            own_start: run.own_start as u32,
            stores: stores.into(),
        }));
        self.tokens.extend(run.tokens);
        self.positions.extend(position..position + tokens);
        self.lengths.resize(self.tokens.len(), run.length as u32);
    }
}

impl Decoding<'_> {
    /// Runs one pass, and returns each sample's next token with its log-probability. The token is [`IGNORED`] if the
    /// logits are not finite. A pass with nothing in it still serves other ranks' tokens with its experts.
    pub fn step(
        &mut self,
        weights: &mut Gathered,
        samples: &[NextToken],
        prompts: &[TokenRun],
    ) -> Result<Vec<(u32, f32)>> {
        const FILLER: TokenRun = TokenRun { tokens: &[0], position: 0, length: 1, shared: [0, 0], own_start: 0 };
        let Decoder { blueprint, buffers } = self.decoder;
        let stream = &weights.stream().clone();
        let mesh = weights.mesh();
        let mut rows = PassRows::default();
        for sample in samples {
            rows.push(&sample.run, true);
        }
        // Few sizes of a pass make few CUDA graphs.
        let is_replayed = prompts.is_empty()
            && stream.cuda_handle().is_some()
            && mesh.model_parallel_size() * mesh.size(MeshAxis::Expert) == 1;
        let drawn = if is_replayed { padded_count(samples.len()).min(blueprint.room.samples) } else { samples.len() };
        // A pass has at least one row.
        let rows_before_prompts = if prompts.is_empty() { drawn.max(1) } else { drawn };
        for _ in samples.len()..rows_before_prompts {
            rows.push(&FILLER, false);
        }
        for prompt in prompts {
            rows.push(prompt, true);
        }

        let extent = Extent {
            sequences: 1,
            seq_length: rows.tokens.len(),
            samples: 1,
            is_divided: false,
            has_positions: true,
            is_training: false,
            adapts: true,
            spans: None,
            mesh,
        };
        let mut cx = Context { buffers, layout: &blueprint.graph.layout, extent, saves: false };
        cx.extent.spans = upload_spans(stream, cx, &rows.spans)?;
        blueprint.upload_rows(stream, cx, &rows)?;
        blueprint.upload_draws(stream, cx, samples, drawn)?;
        let mut forward = || blueprint.forward(weights, cx, self.sampler, drawn);
        if is_replayed {
            self.replays.entry(drawn).or_default().run(stream, forward)?
        } else {
            forward()?
        };
        if samples.is_empty() {
            return Ok(Vec::new());
        }

        let (loss, _) = blueprint.head()?;
        let tokens: Vec<u32> = stream.read(blueprint.drawn_tokens(cx, loss)?.slice_rows(0..samples.len())?)?;
        let losses: Vec<f32> = stream.read(cx.view(loss.losses.buffer)?.slice_rows(0..samples.len())?)?;
        Ok(tokens.into_iter().zip(losses).map(|(token, loss)| (token, 0.0 - loss)).collect())
    }
}

fn padded_count(samples: usize) -> usize {
    if samples <= 16 { samples.next_power_of_two() } else { samples.next_multiple_of(16) }
}

impl DecoderBlueprint {
    fn head(&self) -> Result<(&LossLayer, &Head)> {
        match self.graph.loss(0)? {
            loss @ LossLayer { kind: LossKind::Head(head), .. } => Ok((loss, head)),
            _ => Err(Error::invalid("only a model that ends in `Graph::lm_head` can generate")),
        }
    }

    /// They are the labels of the head's loss.
    fn drawn_tokens<'a>(&self, cx: Context<'a>, loss: &LossLayer) -> Result<View<'a>> {
        cx.padded(self.graph.inputs[loss.input].buffer)
    }

    fn upload_rows(&self, stream: &Stream, cx: Context, rows: &PassRows) -> Result<()> {
        let graph = &self.graph;
        let of_input = |kind| match kind {
            InputKind::Ids => Some(Data::Ids(&rows.tokens)),
            InputKind::Positions => Some(Data::Ids(&rows.positions)),
            _ => None,
        };
        let data = Vec::from_iter(graph.inputs.iter().map(|input| of_input(input.kind)));
        cx.write(stream, cx.layout.positions, &rows.positions, 0)?;
        for input in &graph.inputs {
            match input.kind {
                InputKind::Ids => input.upload(stream, cx, Data::Ids(&rows.tokens))?,
                // The head's loss then runs on all rows.
                InputKind::Labels if cx.model_parallel_size() > 1 => cx.write(stream, input.buffer, &[], IGNORED)?,
                _ => {}
            }
        }
        let layout = Layout { sequences: 1, seq_length: rows.tokens.len(), ..Layout::default() };
        graph.layout.balance.begin(stream, cx, &Padding::of(&layout, cx))?;
        graph.ropes.choose_angles(stream, cx, &rows.positions, &rows.lengths)?;
        for op in graph.nodes.iter().filter_map(|node| node.op()) {
            op.operation().begin(stream, cx, &layout, &data)?;
        }
        cx.buffers.reset_fp8_scales(stream)
    }

    /// For `drawn` rows, of which the last may belong to no sample.
    fn upload_draws(&self, stream: &Stream, cx: Context, samples: &[NextToken], drawn: usize) -> Result<()> {
        let mut marked: Vec<u32> = Vec::new();
        let mut draws = Vec::with_capacity(drawn);
        for NextToken { key, penalised, banned, .. } in samples {
            draws.push(Draw {
                key: [*key as u32, (key >> 32) as u32],
                first_marked: marked.len() as u32,
                penalised: penalised.len() as u32,
                banned: banned.len() as u32,
            });
            marked.extend(*penalised);
            marked.extend(banned);
        }
        draws.resize(drawn, Draw::default());
        ensure!(marked.len() <= self.marked.len(), "generation can suppress up to {EXTRA_BANS} tokens; name fewer");
        stream.write(cx.buffers.matrix(self.marked, 1, marked.len())?, &marked)?;
        stream.write::<u32>(cx.buffers.matrix(self.draws, drawn, Draw::WORDS)?, bytemuck::cast_slice(&draws))
    }

    /// Draws a token for each of the first `drawn` rows.
    fn forward(&self, weights: &mut Gathered, cx: Context, sampler: Sampler, drawn: usize) -> Result<()> {
        let graph = &self.graph;
        for planned in &graph.units {
            weights.forward(planned.id, |unit| {
                planned.nodes.clone().try_for_each(|index| match &graph.nodes[index].work {
                    Work::Layer { .. } => run_layer(graph, unit, cx, index, Run::First),
                    Work::Loss { .. } if drawn == 0 => Ok(()),
                    Work::Loss { .. } => {
                        self.draw(unit, cx, graph.view(cx, graph.nodes[index].inputs[0])?, sampler, drawn)
                    }
                })
            })?;
        }
        Ok(())
    }

    /// The log-probabilities come from the kernels that give them in training.
    fn draw(&self, unit: &Unit, cx: Context, x: View, sampler: Sampler, drawn: usize) -> Result<()> {
        let stream = unit.stream();
        let (loss, head) = self.head()?;
        let logits = head.logits(unit, cx, x)?;
        for rows in logits.chunks().take_while(|rows| rows.start < drawn) {
            let rows = rows.start..rows.end.min(drawn);
            let chunk = logits.compute(rows.clone())?;
            let draws = cx.buffers.whole(self.draws)?.slice_rows(rows.clone())?;
            let workspace = cx.buffers.matrix(self.workspace, rows.len(), self.workspace.cols)?;
            let tokens = self.drawn_tokens(cx, loss)?.slice_rows(rows.clone())?;
            sampler.sample(stream, chunk, draws, cx.buffers.whole(self.marked)?, workspace, tokens)?;
            if logits.are_local() {
                ops::cross_entropy(stream, chunk, tokens, None, cx.view(loss.losses.buffer)?.slice_rows(rows)?, None)?;
            }
        }
        if logits.are_local() { Ok(()) } else { loss.forward(unit, cx, x, None) }
    }
}
