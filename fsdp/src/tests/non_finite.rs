//! Steps that are skipped, declined or discarded, and the search for what made one fail.

use std::time::{Duration, Instant};

use flatshard_kernels::internal::StreamInternals;
use flatshard_kernels::{ErrorKind, Result};

use super::{Constant, Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with};
use crate::{Fsdp, Options, ParamId, Precision, Report, Step, UnitId, Visit};

/// A step whose backward pass gives each unit's gradient one of `values`, and that `end` ends.
fn step(
    fsdp: &mut Fsdp,
    ids: &[(UnitId, ParamId)],
    values: [f32; 3],
    end: impl FnOnce(Step<'_>) -> Result<Report>,
) -> Result<Report> {
    let constant = Constant::new(fsdp, [20, 20])?;
    let mut step = fsdp.step(1)?;
    let mut pass = step.micro_batch()?;
    for (&(unit, param), value) in ids.iter().zip(values).rev() {
        pass.backward(unit, |unit| constant.add(unit, param, value))?;
    }
    end(step)
}

#[test]
fn too_many_bad_steps_name_where_the_backward_pass_failed_and_leave_the_engine_alive() {
    let (spec, ids) = chain(3, [20, 20]);
    for precision in [Precision::Bf16, Precision::Fp16] {
        let options = Options::new().precision(precision).max_skipped_steps(2);
        let error = on_ranks((cpu, 3), &spec, &options, |fsdp, rank| {
            let bad = if rank == 2 { [f32::NAN, f32::NAN, 1.0] } else { [1.0; 3] };
            for values in [bad, bad, [1.0; 3], bad, bad] {
                step(fsdp, &ids, values, |step| step.finish(1))?;
            }
            let error = step(fsdp, &ids, bad, |step| step.finish(1)).unwrap_err();
            assert!(!step_with(fsdp, ids[1], &[1.0])?.skipped());
            Ok(error)
        });
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::NonFinite);
        assert!(message.contains("3 steps in a row, up to step 6") && message.contains("at weight1;"), "{message}");
        assert_eq!(message.contains("fp16"), precision == Precision::Fp16, "{message}");
    }
}

fn a_bad_weight_is_blamed_before_the_gradients_that_it_spoils(open: Open) {
    let (spec, ids) = chain(3, [20, 20]);
    for (value, want) in [(f32::NAN, "weight1 holds a weight that is not finite"), (-3e30, "to 3.0e30 in weight1")] {
        let cause = on_ranks((open, 2), &spec, &Options::new(), |fsdp, _| {
            let mut weights = [1.0; 400];
            weights[399] = value;
            fsdp.write_param(ids[1].1, &weights)?;
            let report = step(fsdp, &ids, [f32::NAN; 3], |step| step.finish(1))?;
            fsdp.diagnose(&report)
        });
        assert!(cause.contains(want), "{cause}");
    }
}

fn a_declined_step_counts_and_a_discarded_one_leaves_no_trace(open: Open) {
    let (spec, ids) = chain(3, [20, 20]);
    let options = Options::new().precision(Precision::Fp16).initial_loss_scale(1.0);
    on_ranks((open, 2), &spec, &options, |fsdp, rank| {
        let declined = step(fsdp, &ids, [0.0, 3.0, 4.0], |step| step.finish_if(1, |_| rank == 0))?;
        let norms: Vec<_> = declined.unit_grad_norms().iter().map(|(unit, norm)| (unit.as_str(), *norm)).collect();
        assert_eq!(norms, [("unit0", 0.0), ("unit1", 60.0), ("unit2", 80.0)]);
        assert!(declined.skipped() && declined.grad_norm() == 100.0);

        assert!(step(fsdp, &ids, [f32::INFINITY; 3], |step| step.discard(1))?.grad_norm().is_nan());
        assert!(step(fsdp, &ids, [1.0; 3], |step| step.discard(1))?.skipped());
        assert_eq!((fsdp.steps(), fsdp.read_param(ids[2].1)?), (1, vec![1.0; 400]));

        let accepted = step(fsdp, &ids, [1.0; 3], |step| step.finish_if(1, |_| true))?;
        assert!(!accepted.skipped() && accepted.loss_scale() == 1.0);
        assert!(fsdp.read_param(ids[2].1)?[0] < 1.0);
        Ok(())
    });
}

/// A busy machine makes all of it take longer, so the test relies only on the order of things, and on a pause's least length.
fn the_time_of_a_slow_visit_counts_on_its_rank_alone(open: Open) {
    const SHORTEST_PAUSE: f64 = 0.29;
    let (mut spec, ids) = chain(1, [20, 20]);
    let (unit, _) = ids[0];
    spec.route([Visit::Forward(unit)]);
    on_ranks((open, 2), &spec, &Options::new().overlap(false), |fsdp, rank| {
        fsdp.time_visits();
        let begun = Instant::now();
        fsdp.world().barrier("the start of the clocks")?;
        // Rank 1 pauses twice: before the all-gather, which holds up both ranks, and in its visit.
        let pause = Duration::from_millis(300 * rank as u64);
        fsdp.device().stream().delay(pause)?;
        let mut step = fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        pass.forward(unit, |unit| unit.stream().delay(pause))?;
        pass.stream().synchronize()?;
        let longest = begun.elapsed().as_secs_f64() - SHORTEST_PAUSE;
        step.finish(1)?;
        let seconds = fsdp.visit_seconds()?;
        assert!((SHORTEST_PAUSE * rank as f64..=longest).contains(&seconds), "rank {rank}: {seconds}, {longest}");
        Ok(())
    });
}

on_cpu_and_cuda!(
    a_bad_weight_is_blamed_before_the_gradients_that_it_spoils,
    a_declined_step_counts_and_a_discarded_one_leaves_no_trace,
    the_time_of_a_slow_visit_counts_on_its_rank_alone,
);

#[test]
fn a_gradient_without_a_count_is_an_error_unless_it_is_declined() {
    let (spec, ids) = chain(3, [20, 20]);
    on_ranks((cpu, 2), &spec, &Options::new(), |fsdp, _| {
        assert!(step(fsdp, &ids, [0.0; 3], |step| step.finish(0))?.skipped());
        assert!(step(fsdp, &ids, [1.0; 3], |step| step.finish_if(0, |_| false))?.skipped());
        let error = step(fsdp, &ids, [1.0; 3], |step| step.finish(0)).unwrap_err();
        assert!(error.to_string().contains("step 3 has a gradient, and no rank has counted"), "{error}");
        assert!(!step(fsdp, &ids, [1.0; 3], |step| step.finish(1))?.skipped());
        Ok(())
    });
}
