//! Expert parallelism: rows go to the ranks that hold their experts, and the results come back.
//!
//! | pass | all-to-all | beside |
//! |---|---|---|
//! | forward | `x` out to the second half of each rank's experts | the matmuls of the first half |
//! | | the first half's outputs back | the matmuls of the second |
//! | backward | `dy` out | |
//! | | `x` out again, so that no rank keeps the others' rows | the matmuls of `down_proj` |
//! | | `dx` and the dots back | the weight-gradient matmul of `gate_up_proj` |
//!
//! Only the first turn's activations are saved, so the forward pass takes it last. The backward pass recomputes the
//! others'. A rank without tokens of its own runs the same, with `None` for those.

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, MeshAxis, Pending, ProcessGroup, Unit};
use flatshard_kernels::ops::{self, Groups, Routing, Sorted};
use flatshard_kernels::{Error, Result, Stream, View, Write};
use parking_lot::Mutex;

use super::config::ExpertsConfig;
use super::mlps::{BoundMlps, Mlps};
use super::transit::{Leg, Load, Transit};
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32, U32};
use crate::parallel::Pass;

/// The load that one turn takes, as a percentage of an even one.
const PLANNED_LOAD: usize = 125;

const FORWARD_LEGS: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct OwnTokens<'a> {
    pub(super) x: View<'a>,
    pub(super) routing: Routing<'a>,
    pub(super) sorted: Sorted<'a>,
}

#[derive(Clone, Copy)]
pub(crate) struct OwnGradients<'a> {
    pub(super) tokens: OwnTokens<'a>,
    pub(super) dy: View<'a>,
}

/// One kind of row on its way.
#[derive(Clone, Copy)]
struct Channel {
    /// `[ranks × capacity, cols]`: those of this rank's picks, as they leave or come back.
    at_tokens: Buffer,
    /// The same for those of its experts, as they arrive or go back.
    at_experts: Buffer,
    /// `[picks, cols]`: what has come back, in the order of the sorted picks.
    returned: Buffer,
}

pub(crate) struct Dispatcher {
    mlps: Mlps,
    capacity: usize,
    rows: Channel,
    dots: Channel,
    /// `[rows of the experts, hidden]`: `x` in the backward pass.
    inputs: Buffer,
    /// `[ranks, experts + 3]`: each rank's offsets, its capacity, and whether it wants outputs.
    loads: Buffer,
    // Those of the current turn's legs.
    offsets: Buffer,
    sources: Buffer,
    rows_of_arrivals: Buffer,
    /// Of the latest forward pass.
    transit: Mutex<Option<Transit>>,
}

impl Dispatcher {
    pub(super) fn declare(builder: &mut Builder, config: &ExpertsConfig) -> Self {
        let &ExpertsConfig { hidden_size: hidden, num_experts, top_k, .. } = config;
        let ranks = builder.options.expert_groups;
        let tokens = builder.row_count();
        let picks = tokens * top_k;
        let capacity = (picks * PLANNED_LOAD).div_ceil(100 * ranks).min(tokens * top_k.min(num_experts / ranks));
        let mlps = Mlps::declare(builder, config, ranks * capacity);
        for (pass, count) in [(Pass::Forward, 2), (Pass::Backward, 3)] {
            for _ in 0..count {
                builder.collective(pass, MeshAxis::Expert, Element::Compute, picks.saturating_mul(hidden));
            }
        }
        let mut channel = |name: &str, element, cols| Channel {
            at_tokens: builder.scratch_of(&format!("leaving {name}"), element, ranks * capacity, cols),
            at_experts: builder.scratch_of(&format!("arriving {name}"), element, ranks * capacity, cols),
            returned: builder.scratch_of(&format!("returned {name}"), element, picks, cols),
        };
        Self {
            capacity,
            rows: channel("rows", Element::Compute, hidden),
            dots: channel("dots", F32, 1),
            inputs: builder.backward_scratch("inputs of experts", Element::Compute, mlps.room(), hidden),
            loads: builder.scratch_of("loads of ranks", U32, ranks, num_experts + 3),
            offsets: builder.scratch_of("offsets of own experts", U32, 1, num_experts / ranks + FORWARD_LEGS),
            sources: builder.scratch_of("arrivals of rows", U32, 1, mlps.room()),
            rows_of_arrivals: builder.scratch_of("rows of arrivals", U32, 1, ranks * capacity),
            mlps,
            transit: Mutex::new(None),
        }
    }

    /// Saves what the backward pass needs, and writes `y` if there is one. The host waits once, for the ranks' counts.
    pub fn forward(&self, unit: &Unit, buffers: &Buffers, own: Option<OwnTokens>, y: Option<View>) -> Result<()> {
        let (transit, any_wants_outputs) = self.compare_loads(unit, buffers, own, y.is_some())?;
        let turns = if any_wants_outputs { transit.turns() } else { 1 };
        for turn in (0..turns).rev() {
            let legs = self.begin_turn(unit, buffers, &transit, turn, FORWARD_LEGS)?;
            let arrivals = legs.iter().map(|leg| leg.start_sending(own.map(|own| (own.x, own, None))));
            let mut outputs = Vec::new();
            for (leg, arrival) in legs.iter().zip(arrivals.collect::<Result<Vec<_>>>()?) {
                leg.receive(arrival, leg.mlps.rows)?;
                leg.mlps.activate(unit, leg.mlps.rows)?;
                if any_wants_outputs {
                    leg.mlps.write_outputs(unit)?;
                    outputs.push(leg.start_returning(self.rows, leg.mlps.rows)?);
                }
            }
            for (leg, outputs) in legs.iter().zip(outputs) {
                leg.take_back(self.rows, outputs, own.is_some())?;
            }
        }
        *self.transit.lock() = Some(transit);
        let Some((OwnTokens { routing, sorted, .. }, y)) = own.zip(y) else { return Ok(()) };
        let returned = buffers.whole(self.rows.returned)?;
        ops::unpermute(unit.stream(), returned, sorted.rows, Some(routing.scores), y, Write::Set)
    }

    /// Adds to the experts' gradients, and leaves the rest in [`Self::returned`].
    pub fn backward(&self, unit: &BackwardUnit, buffers: &Buffers, own: Option<OwnGradients>) -> Result<()> {
        let transit = self.transit.lock().take();
        let transit =
            transit.ok_or_else(|| Error::invalid("the backward pass of experts must follow a forward pass"))?;
        for number in 0..transit.turns() {
            let turn = &self.begin_turn(unit, buffers, &transit, number, 1)?[0];
            let mlps = &turn.mlps;
            let x = buffers.matrix(self.inputs, mlps.rows.rows(), self.inputs.cols)?;
            let arrival = turn.start_sending(own.map(|own| (own.dy, own.tokens, Some(own.tokens.routing.scores))))?;
            turn.receive(arrival, mlps.rows)?;
            let arrival = turn.start_sending(own.map(|own| (own.tokens.x, own.tokens, None)))?;
            if number == 0 {
                mlps.down_backward(unit)?;
                turn.receive(arrival, x)?;
            } else {
                turn.receive(arrival, x)?;
                mlps.activate(unit, x)?;
                mlps.down_backward(unit)?;
            }
            mlps.write_input_grads(unit)?;
            let dots = turn.start_returning(self.dots, mlps.dots)?;
            let d_rows = turn.start_returning(self.rows, mlps.rows)?;
            mlps.accumulate_gate_up(unit, x)?;
            turn.take_back(self.dots, dots, own.is_some())?;
            turn.take_back(self.rows, d_rows, own.is_some())?;
        }
        Ok(())
    }

    /// After [`Self::backward`]: each sorted pick's share of `dx`, and its dot.
    pub(super) fn returned<'a>(&self, buffers: &'a Buffers) -> Result<(View<'a>, View<'a>)> {
        Ok((buffers.whole(self.rows.returned)?, buffers.whole(self.dots.returned)?))
    }

    /// Also returns whether any rank wants its outputs, which none does when it only recomputes.
    fn compare_loads(
        &self,
        unit: &Unit,
        buffers: &Buffers,
        own: Option<OwnTokens>,
        wants_outputs: bool,
    ) -> Result<(Transit, bool)> {
        let stream = unit.stream();
        let group = unit.group(MeshAxis::Expert)?;
        let all = buffers.whole(self.loads)?;
        let own_load = all.slice_rows(group.index()..group.index() + 1)?;
        let offsets_len = all.cols() - 2;
        let mut words = vec![0; offsets_len];
        words.extend([self.capacity as u32, wants_outputs.into()]);
        stream.write(own_load, &words)?;
        if let Some(own) = own {
            stream.copy(own.sorted.offsets, own_load.slice(0..offsets_len)?)?;
        }
        group.start_all_gather(own_load, all)?.wait()?;

        let words = stream.read::<u32>(all)?;
        let of_ranks = || words.chunks(all.cols());
        let load =
            |words: &[u32]| Load { offsets: words[..offsets_len].to_vec(), capacity: words[offsets_len] as usize };
        let transit = Transit::new(of_ranks().map(load).collect(), group.index());
        Ok((transit, of_ranks().any(|words| words[offsets_len + 1] != 0)))
    }

    fn begin_turn<'a>(
        &'a self,
        unit: &'a Unit,
        buffers: &'a Buffers,
        transit: &Transit,
        turn: usize,
        most_legs: usize,
    ) -> Result<Vec<BoundLeg<'a>>> {
        let stream = unit.stream();
        let upload = |buffer, first: usize, values: &[u32]| {
            let view = buffers.whole(buffer)?.slice(first..first + values.len())?;
            stream.write(view, values).map(|()| view)
        };
        let bind = |(number, leg): (usize, Leg)| {
            let groups = Groups { offsets: upload(self.offsets, leg.first_expert + number, &leg.offsets)? };
            Ok(BoundLeg {
                stream,
                buffers,
                group: unit.group(MeshAxis::Expert)?,
                rows: self.rows,
                mlps: self.mlps.on(buffers, groups, leg.first_expert, leg.rows.clone())?,
                sources: upload(self.sources, leg.rows.start, &leg.sources)?,
                rows_of_arrivals: upload(self.rows_of_arrivals, leg.received.start, &leg.rows_of_arrivals)?,
                leg,
            })
        };
        transit.legs(turn, most_legs, Groups::alignment(stream)).into_iter().enumerate().map(bind).collect()
    }
}

/// A [`Leg`] on the device.
struct BoundLeg<'a> {
    leg: Leg,
    stream: &'a Stream,
    buffers: &'a Buffers,
    group: ProcessGroup<'a>,
    rows: Channel,
    mlps: BoundMlps<'a>,
    sources: View<'a>,
    rows_of_arrivals: View<'a>,
}

impl<'a> BoundLeg<'a> {
    fn at_tokens(&self, channel: Channel) -> Result<View<'a>> {
        self.buffers.whole(channel.at_tokens)?.slice_rows(self.leg.sent.clone())
    }

    fn at_experts(&self, channel: Channel) -> Result<View<'a>> {
        self.buffers.whole(channel.at_experts)?.slice_rows(self.leg.received.clone())
    }

    /// For each rank, the sorted picks that go there, and their rows of [`Self::at_tokens`].
    fn parts(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        self.leg.leaving.iter().scan(0, |end, picks| {
            *end += picks.len();
            Some((picks.clone(), *end - picks.len()..*end))
        })
    }

    /// In elements, from `rows_between(from, to)`.
    fn splits(&self, channel: Channel, rows_between: impl Fn(usize, usize) -> usize) -> Vec<Vec<usize>> {
        let ranks = 0..self.group.size();
        let sent_by = |from| ranks.clone().map(|to| rows_between(from, to) * channel.returned.cols).collect();
        ranks.clone().map(sent_by).collect()
    }

    /// Sends each pick its token's row of a matrix, times any scores. Without a matrix, the picks get zeros.
    fn start_sending(&self, own: Option<(View, OwnTokens, Option<View>)>) -> Result<Pending<'a>> {
        let send = self.at_tokens(self.rows)?;
        match own {
            Some((matrix, OwnTokens { sorted, .. }, scores)) => {
                for (picks, rows) in self.parts().filter(|(picks, _)| !picks.is_empty()) {
                    let sources = sorted.sources.slice(picks)?;
                    ops::permute(self.stream, matrix, sources, sorted.rows.cols(), scores, send.slice_rows(rows)?)?;
                }
            }
            None => ops::fill(self.stream, send, 0.0)?,
        }
        let splits = self.splits(self.rows, |from, to| self.leg.splits[from][to]);
        self.group.start_unequal_all_to_all(send, self.at_experts(self.rows)?, &splits)
    }

    /// Sorts what has arrived by expert.
    fn receive(&self, arrival: Pending, to: View) -> Result<()> {
        arrival.wait()?;
        ops::permute(self.stream, self.at_experts(self.rows)?, self.sources, 1, None, to)
    }

    /// Sends each of the experts' rows to where it came from.
    fn start_returning(&self, channel: Channel, results: View) -> Result<Pending<'a>> {
        let send = self.at_experts(channel)?;
        ops::permute(self.stream, results, self.rows_of_arrivals, 1, None, send)?;
        let splits = self.splits(channel, |from, to| self.leg.splits[to][from]);
        self.group.start_unequal_all_to_all(send, self.at_tokens(channel)?, &splits)
    }

    fn take_back(&self, channel: Channel, arrival: Pending, is_wanted: bool) -> Result<()> {
        arrival.wait()?;
        for (picks, rows) in self.parts().filter(|(picks, _)| is_wanted && !picks.is_empty()) {
            let to = self.buffers.whole(channel.returned)?.slice_rows(picks)?;
            self.stream.copy(self.at_tokens(channel)?.slice_rows(rows)?, to)?;
        }
        Ok(())
    }
}
