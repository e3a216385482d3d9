//! A mixture of experts as a sublayer.
//!
//! | module | job |
//! |---|---|
//! | `router` | picks each token's experts, and sorts the picks |
//! | `mlps` | this rank's experts, on rows that are sorted by expert |
//! | `fp8` | their operands in FP8 |
//! | `dispatcher` | takes rows to the experts of other ranks, and back |
//! | `transit` | works out from the ranks' counts which row goes where |
//! | `balance` | the balance loss, which pools all layers |
//!
//! Note [A score's gradient needs no expert's output]
//! Those outputs are k times as large as `y`, so they are not kept. A pick adds `score · A · Wᵀ` to `y`, where `A` is its
//! gated unit's output. So `dA = score · dy · W`, and `dA · A` is the score times its gradient. That product is all that
//! the gradient of a softmax needs.
//!
//! Under tensor and context parallelism each rank routes its own tokens, and no expert is split.

mod balance;
mod config;
mod dispatcher;
mod fp8;
mod mlps;
mod router;
mod transit;

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::ops::{self, Groups, Sorted};
use flatshard_kernels::{Result, View, Write};

pub(crate) use self::balance::{Balance, Pools};
pub use self::config::ExpertsConfig;
pub(crate) use self::dispatcher::Dispatcher;
use self::dispatcher::{OwnGradients, OwnTokens};
use self::mlps::Mlps;
use self::router::Router;
use super::linear::{Linear, WeightGrad};
use super::sublayer::Sublayer;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;

pub(crate) struct Mixture {
    router: Router,
    experts: Location,
    /// `[tokens, hidden]`: `x` in the backward pass.
    input: Buffer,
}

enum Location {
    Here(Box<Mlps>),
    AcrossRanks(Box<Dispatcher>),
}

impl Mixture {
    /// Declares its parameters, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, pools: &mut Pools, config: &ExpertsConfig, cols: usize) -> Result<Self> {
        config.check(cols, builder.options.expert_groups)?;
        let picks = builder.row_count() * config.top_k;
        let router = Router::declare(builder, pools, config)?;
        let experts = match builder.options.expert_groups {
            1 => Location::Here(Box::new(Mlps::declare(builder, config, picks))),
            _ => Location::AcrossRanks(Box::new(Dispatcher::declare(builder, config))),
        };
        Ok(Self { router, experts, input: builder.scratch("own input", cols) })
    }

    /// Saves what the backward pass needs, and writes `y` if there is one.
    fn run(&self, unit: &Unit, cx: Context, x: View, y: Option<View>) -> Result<()> {
        let stream = unit.stream();
        let routing = self.router.routing(cx)?;
        let sorted = self.sorted(unit, cx)?;
        self.router.forward(unit, cx, x, sorted)?;
        let mlps = match &self.experts {
            Location::Here(mlps) => {
                mlps.on(cx.buffers, Groups { offsets: sorted.offsets }, 0, 0..sorted.sources.len())?
            }
            Location::AcrossRanks(dispatcher) => {
                return dispatcher.forward(unit, cx.buffers, Some(OwnTokens { x, routing, sorted }), y);
            }
        };
        sorted.permute(stream, x, None, mlps.rows)?;
        mlps.activate(unit, mlps.rows)?;
        let Some(y) = y else { return Ok(()) };
        mlps.write_outputs(unit)?;
        ops::unpermute(stream, mlps.rows, sorted.rows, Some(routing.scores), y, Write::Set)
    }

    /// Rows that travel are padded where they arrive.
    fn sorted<'a>(&self, unit: &Unit, cx: Context<'a>) -> Result<Sorted<'a>> {
        match self.experts {
            Location::Here(_) => self.router.sorted(cx, Groups::alignment(unit.stream())),
            Location::AcrossRanks(_) => self.router.sorted(cx, 1),
        }
    }
}

impl Sublayer for Mixture {
    fn first(&self) -> &Linear {
        &self.router.gate
    }

    fn last(&self) -> Option<&Linear> {
        None
    }

    fn dispatcher(&self) -> Option<&Dispatcher> {
        match &self.experts {
            Location::Here(_) => None,
            Location::AcrossRanks(dispatcher) => Some(dispatcher),
        }
    }

    fn write_output(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        self.run(unit, cx, x, Some(y))
    }

    fn save_activations(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        self.run(unit, cx, x, None)
    }

    fn input_room<'a>(&self, _: &Unit, cx: Context<'a>) -> Result<Option<View<'a>>> {
        cx.view(self.input).map(Some)
    }

    fn input_grad<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>> {
        let stream = unit.stream();
        let x = cx.view(self.input)?;
        let routing = self.router.routing(cx)?;
        let sorted = self.sorted(unit, cx)?;
        let (d_rows, dots) = match &self.experts {
            Location::Here(mlps) => {
                let mlps = mlps.on(cx.buffers, Groups { offsets: sorted.offsets }, 0, 0..sorted.sources.len())?;
                sorted.permute(stream, dy, Some(routing.scores), mlps.rows)?;
                mlps.down_backward(unit)?;
                sorted.permute(stream, x, None, mlps.rows)?;
                mlps.accumulate_gate_up(unit, mlps.rows)?;
                mlps.write_input_grads(unit)?;
                (mlps.rows, mlps.dots)
            }
            Location::AcrossRanks(dispatcher) => {
                let own = OwnGradients { tokens: OwnTokens { x, routing, sorted }, dy };
                dispatcher.backward(unit, cx.buffers, Some(own))?;
                dispatcher.returned(cx.buffers)?
            }
        };
        self.router.backward(unit, cx, x, sorted, dots, dx)?;
        ops::unpermute(stream, d_rows, sorted.rows, None, dx, Write::Add)?;
        Ok(WeightGrad::done(self.first(), cx))
    }
}
