//! Checks a batch against a model, and puts it on the device.

use flatshard_fsdp::MicroBatch;
use flatshard_kernels::{Error, Result, ensure};

use super::experts::BalanceCounts;
use crate::batch::{Batch, Data, InputKind, Padding, Receiver, upload_layout, upload_spans};
use crate::buffer::{Buffer, Buffers};
use crate::context::{Context, Extent};
use crate::graph::Blueprint;
use crate::handles::Rows;

/// What is still known of the latest batch, once it is on the device.
#[derive(Clone)]
pub(super) struct Latest {
    pub extent: Extent,
    pub padding: Padding,
    pub counts: BalanceCounts,
    /// By input: whether the batch had data for it.
    pub is_given: Vec<bool>,
    /// The id of its micro-batch.
    pub pass: u64,
    pub awaits_backward: bool,
}

impl Latest {
    pub fn check_given(&self, blueprint: &Blueprint, input: usize) -> Result<()> {
        let declared = &blueprint.inputs[input];
        if self.is_given[input] {
            return Ok(());
        }
        let losses = Vec::from_iter(blueprint.losses().map(|(_, loss, _)| loss.input));
        let which = match losses.iter().position(|&of_loss| of_loss == input) {
            Some(index) if losses.len() > 1 => format!(" for loss {} of the graph's {}", index + 1, losses.len()),
            _ => String::new(),
        };
        Err(Error::invalid(format_args!(
            "the batch has no {}{which}; give them with {}",
            declared.name,
            declared.method()
        )))
    }
}

pub(super) fn begin(
    blueprint: &Blueprint,
    buffers: &Buffers,
    pass: &MicroBatch,
    batch: &Batch,
    needs_losses: bool,
    attends_by_spans: bool,
) -> Result<Latest> {
    let Blueprint { options, inputs, .. } = blueprint;
    let layout = &batch.layout;
    layout.check(options)?;
    let extent = layout.extent(pass.is_training() && options.has_backward(), pass.mesh());
    check_room_for_samples(blueprint, extent.samples)?;
    ensure!(extent.adapts || !extent.is_training, "a batch without adapters can only be evaluated");
    ensure!(
        !needs_losses || blueprint.losses().next().is_some(),
        "the model has no loss; add one to its graph, or use `Model::forward` and `Model::backward`"
    );

    let positions = inputs.iter().any(|input| input.kind == InputKind::Positions).then(|| layout.positions());
    let data = data_by_input(blueprint, batch, positions.as_deref())?;
    pass.compare_inputs(&(layout, &data));
    let cx = Context { buffers, layout: &blueprint.layout, extent, saves: extent.is_training };
    let padding = Padding::of(layout, cx);
    let counts = match blueprint.layout.balance.has_layers() {
        true => BalanceCounts::of(blueprint, cx, &padding, &data),
        false => BalanceCounts::default(),
    };
    let mut latest = Latest {
        extent,
        padding,
        counts,
        is_given: data.iter().map(Option::is_some).collect(),
        pass: pass.id(),
        awaits_backward: true,
    };
    for (index, input) in inputs.iter().enumerate() {
        if needs_losses || !matches!(input.kind, InputKind::Labels | InputKind::Targets) {
            latest.check_given(blueprint, index)?;
        }
        data[index].map_or(Ok(()), |data| input.check(cx, data))?;
    }

    let stream = pass.stream();
    for (input, data) in inputs.iter().zip(&data) {
        data.map_or(Ok(()), |data| input.upload(stream, cx, data))?;
        if input.kind == InputKind::Floats {
            // A NaN there would spread, even though its gradient is zero.
            let Buffer { per, scope, .. } = input.buffer;
            latest.padding.zero(stream, per, cx.view(input.buffer)?, cx.rows_in(scope, per).start)?;
        }
    }
    upload_layout(pass, cx, layout, options)?;
    if attends_by_spans {
        latest.extent.spans = upload_spans(stream, cx, &layout.token_spans())?;
    }
    blueprint.layout.balance.begin(stream, cx, &latest.padding)?;
    blueprint.ropes.begin(stream, cx, layout)?;
    for op in blueprint.nodes.iter().filter_map(|node| node.op()) {
        op.operation().begin(stream, cx, layout, &data)?;
    }
    buffers.reset_fp8_scales(stream)?;
    Ok(latest)
}

fn check_room_for_samples(blueprint: &Blueprint, samples: usize) -> Result<()> {
    let room = blueprint.options.samples;
    ensure!(
        samples <= room || blueprint.values.iter().all(|value| value.shape.rows == Rows::Tokens),
        "the batch has {samples} samples, and the model has room for {room}; raise `ModelOptions::samples`"
    );
    Ok(())
}

fn data_by_input<'a>(
    blueprint: &Blueprint,
    batch: &Batch<'a>,
    positions: Option<&'a [u32]>,
) -> Result<Vec<Option<Data<'a>>>> {
    let mut by_input = vec![None; blueprint.inputs.len()];
    for (slot, input) in by_input.iter_mut().zip(&blueprint.inputs) {
        if input.kind == InputKind::Positions {
            *slot = positions.map(Data::Ids);
        }
    }
    for &(receiver, data) in &batch.data {
        let index = match receiver {
            Receiver::Input(handle) => blueprint.id.index_of(handle)?,
            Receiver::Value(handle) => {
                let input = blueprint.values[blueprint.id.index_of(handle)?].input;
                input.ok_or_else(|| Error::invalid("the batch gives data to a layer's output, which is no input"))?.0
            }
        };
        let input = &blueprint.inputs[index];
        ensure!(input.kind != InputKind::Positions, "give the positions with {}", input.method());
        ensure!(by_input[index].replace(data).is_none(), "the batch gives the {} twice", input.name);
    }
    Ok(by_input)
}
