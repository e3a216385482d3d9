//! An id names something only in the spec that returned it.

use flatshard_collectives::World;
use flatshard_kernels::{ErrorKind, Result};

use super::cpu;
use crate::{ActivationId, Element, Fsdp, Init, ModelSpec, Options, ParamId, Plan, Sgd, UnitId, Visit};

struct Ids {
    unit: UnitId,
    param: ParamId,
    stack: ParamId,
    activation: ActivationId,
}

fn declare(spec: &mut ModelSpec) -> Ids {
    let unit = spec.unit("unit");
    let params = ["a", "b"].map(|name| spec.param(unit, name, [2, 2], Init::constant(1.0)));
    let stack = spec.adjacent(&params);
    let activation = spec.activation("x", Element::Compute, 1, 2);
    Ids { unit, param: params[0], stack, activation }
}

fn assert_foreign(outcome: Result<()>) {
    let error = outcome.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("another model"), "{error:?}");
}

#[test]
fn an_engine_refuses_the_ids_of_a_spec_that_was_declared_alike() {
    let mut spec = ModelSpec::new();
    let own = declare(&mut spec);
    let twin = declare(&mut ModelSpec::new());
    type Use = fn(&mut Fsdp, UnitId, &Ids) -> Result<()>;
    let uses: [Use; 8] = [
        |fsdp, _, ids| fsdp.activation(ids.activation).map(drop),
        |fsdp, _, ids| fsdp.read_param(ids.param).map(drop),
        |fsdp, _, ids| fsdp.write_param(ids.stack, &[0.0; 8]),
        |fsdp, _, ids| fsdp.step(1)?.micro_batch()?.forward(ids.unit, |_| Ok(())),
        |fsdp, unit, ids| fsdp.step(1)?.micro_batch()?.forward(unit, |unit| unit.weight(ids.stack).map(drop)),
        |fsdp, unit, ids| fsdp.step(1)?.micro_batch()?.forward(unit, |unit| unit.weight_scale(ids.param).map(drop)),
        |fsdp, unit, ids| fsdp.step(1)?.micro_batch()?.forward(unit, |unit| unit.is_trained(ids.param).map(drop)),
        |fsdp, unit, ids| fsdp.step(1)?.micro_batch()?.backward(unit, |unit| unit.main_grad(ids.param).map(drop)),
    ];
    for using in uses {
        let engine = || Fsdp::builder(spec.clone()).optimizer(Sgd::new(1.0)).build(&World::alone(), &cpu()?);
        using(&mut engine().unwrap(), own.unit, &own).unwrap();
        assert_foreign(using(&mut engine().unwrap(), own.unit, &twin));
    }
}

#[test]
fn a_spec_refuses_what_its_clone_declared_later() {
    let edits: [fn(&mut ModelSpec, &Ids); 5] = [
        |spec, ids| spec.freeze(ids.param),
        |spec, ids| spec.weight_decay(ids.stack, 0.1),
        |spec, ids| spec.opens(ids.unit, ids.unit),
        |spec, ids| spec.route([Visit::Forward(ids.unit)]),
        |spec, ids| _ = spec.param(ids.unit, "c", [1], Init::constant(0.0)),
    ];
    for edit in edits {
        let mut spec = ModelSpec::new();
        spec.unit("shared");
        let of_clone = declare(&mut spec.clone());
        let own = declare(&mut spec);
        let plan_with = |ids| {
            let mut spec = spec.clone();
            edit(&mut spec, ids);
            Plan::new(&spec, &Options::new(), 2, 0).map(drop)
        };
        plan_with(&own).unwrap();
        assert_foreign(plan_with(&of_clone));
    }
}
