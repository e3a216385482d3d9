//! The passes of generation: some samples get their next token, and some prompts go into the key-value cache.

use std::collections::HashMap;

use flatshard_fsdp::generation::Gathered;
use flatshard_fsdp::{DeviceMesh, MeshAxis, Unit};
use flatshard_kernels::ops::{self, Draw, IGNORED, Sampler, TokenSpan};
use flatshard_kernels::{Error, Replay, Result, Stream, View, ensure};

use super::decoder::{Decoder, DecoderBlueprint, EXTRA_BANS, PASSES_AHEAD};
use super::forward::{Run, run_layer};
use crate::batch::{Data, InputKind, Layout, Padding, cut_span, upload_spans};
use crate::context::{Context, Extent};
use crate::graph::node::Work;
use crate::layers::head::Head;
use crate::layers::loss::{LossKind, LossLayer};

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

/// One run through the model.
#[derive(Debug, Default)]
pub struct Pass<'a> {
    /// Each gets a token.
    pub samples: Vec<NextToken<'a>>,
    /// These only go into the cache.
    pub prompts: Vec<TokenRun<'a>>,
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

impl<'a> Decoding<'a> {
    /// Starts one generation. The weights must stay the same throughout.
    pub fn new(decoder: &'a Decoder, sampler: Sampler) -> Self {
        Self { decoder, sampler, replays: HashMap::new() }
    }

    /// How many passes [`Self::run`] takes at once. Ranks that share a pass need its tokens on the host.
    pub fn most_passes(mesh: DeviceMesh) -> usize {
        if works_alone(mesh) { PASSES_AHEAD } else { 1 }
    }

    /// Runs passes with no wait between them, and returns each one's tokens with their log-probabilities. A token is
    /// [`IGNORED`] if the logits are not finite. A pass with nothing in it still serves other ranks' tokens with its experts.
    ///
    /// All passes have the same samples. Each but the first takes the tokens that the one before it drew, in place of its own.
    pub fn run<'p>(
        &mut self,
        weights: &mut Gathered,
        passes: impl IntoIterator<Item = Pass<'p>>,
    ) -> Result<Vec<Vec<(u32, f32)>>> {
        let mut queued = 0;
        let mut samples = 0;
        for pass in passes {
            self.queue(weights, &pass, queued)?;
            queued += 1;
            samples = pass.samples.len();
        }
        if samples == 0 {
            return Ok(vec![Vec::new(); queued]);
        }

        let Decoder { blueprint, buffers } = self.decoder;
        let tokens: Vec<u32> = weights.stream().read(buffers.matrix(blueprint.unread_tokens, queued, samples)?)?;
        let losses: Vec<f32> = weights.stream().read(buffers.matrix(blueprint.unread_losses, queued, samples)?)?;
        let drawn = Vec::from_iter(tokens.into_iter().zip(losses).map(|(token, loss)| (token, 0.0 - loss)));
        Ok(drawn.chunks(samples).map(<[_]>::to_vec).collect())
    }

    /// `earlier` passes are still unread.
    fn queue(&mut self, weights: &mut Gathered, Pass { samples, prompts }: &Pass, earlier: usize) -> Result<()> {
        const FILLER: TokenRun = TokenRun { tokens: &[0], position: 0, length: 1, shared: [0, 0], own_start: 0 };
        let Decoder { blueprint, buffers } = self.decoder;
        let stream = &weights.stream().clone();
        let mesh = weights.mesh();
        let mut rows = PassRows::default();
        for sample in samples {
            rows.push(&sample.run, true);
        }
        // Few sizes of a pass make few CUDA graphs.
        let is_replayed = prompts.is_empty() && stream.cuda_handle().is_some() && works_alone(mesh);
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
        blueprint.upload_rows(stream, cx, &rows, earlier > 0)?;
        blueprint.upload_draws(stream, cx, samples, drawn)?;
        let mut forward = || blueprint.forward(weights, cx, self.sampler, drawn);
        if is_replayed {
            self.replays.entry(drawn).or_default().run(stream, forward)?
        } else {
            forward()?
        };
        if samples.is_empty() { Ok(()) } else { blueprint.keep_drawn(stream, cx, samples.len(), earlier) }
    }
}

fn works_alone(mesh: DeviceMesh) -> bool {
    mesh.model_parallel_size() * mesh.size(MeshAxis::Expert) == 1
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

    fn upload_rows(&self, stream: &Stream, cx: Context, rows: &PassRows, takes_drawn_tokens: bool) -> Result<()> {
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
                InputKind::Ids if takes_drawn_tokens => {
                    let drawn = self.drawn_tokens(cx, self.head()?.0)?.slice_rows(0..rows.tokens.len())?;
                    stream.copy(drawn, cx.padded(input.buffer)?.slice_rows(0..rows.tokens.len())?)?;
                }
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

    /// Puts the first rows' tokens and losses behind those of `earlier` passes.
    fn keep_drawn(&self, stream: &Stream, cx: Context, samples: usize, earlier: usize) -> Result<()> {
        let (loss, _) = self.head()?;
        let place = |unread| {
            cx.buffers
                .matrix(unread, (earlier + 1) * samples, 1)?
                .slice_rows(earlier * samples..(earlier + 1) * samples)
        };
        stream.copy(self.drawn_tokens(cx, loss)?.slice_rows(0..samples)?, place(self.unread_tokens)?)?;
        stream.copy(cx.view(loss.losses.buffer)?.slice_rows(0..samples)?, place(self.unread_losses)?)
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
