//! Evaluations that end early.

use flatshard_kernels::{DType, Result};

use super::{Open, chain, cpu, meshes_of_four, on_cpu_and_cuda, on_ranks, step_with, try_ranks};
use crate::{Fsdp, MeshAxis, Options, Report, UnitId};

on_cpu_and_cuda!(one_rank_stops_all_at_the_same_round_and_training_goes_on);

/// More than a test could work off.
const ENDLESS: usize = 1 << 24;

/// Each micro-batch has one token, whose loss is its round. Returns how many this rank ran.
fn evaluate(fsdp: &mut Fsdp, unit: UnitId, rounds: usize, cancel_at: Option<usize>) -> Result<(usize, Report)> {
    let loss = fsdp.device().zeros(DType::F32, 1, 1)?;
    let mut evaluation = fsdp.evaluate(rounds)?;
    let mut done = 0;
    while done < rounds && !evaluation.cancel_if(cancel_at == Some(done))? {
        evaluation.micro_batch()?.forward(unit, |unit| {
            unit.stream().write(loss.view(), &[done as f32])?;
            unit.add_loss(loss.view())
        })?;
        done += 1;
    }
    Ok((done, evaluation.finish(done as u64)?))
}

fn one_rank_stops_all_at_the_same_round_and_training_goes_on(open: Open) {
    let (mut spec, ids) = chain(3, [4, 100]);
    spec.experts(ids[1].1);
    for options in meshes_of_four() {
        let weights = on_ranks((open, 4), &spec, &options, |fsdp, rank| {
            step_with(fsdp, ids[0], &[1.0])?;
            // Rank 2 leaves out no visit at the end of a round, so it comes to the vote earlier than the others.
            let unit = ids[if rank == 2 { 2 } else { 0 }].0;
            let rounds = if rank == 3 { 1 } else { ENDLESS };
            let (done, report) = evaluate(fsdp, unit, rounds, (rank == 1).then_some(20))?;
            assert_eq!(done, rounds.min(32));
            assert!(report.cancelled());
            assert_eq!(report.tokens(), 97);
            assert_eq!(report.loss(), f64::from(3 * (0..32).sum::<i32>()) * (1.0 / 97.0));

            let (done, report) = evaluate(fsdp, unit, 40, None)?;
            assert_eq!((done, report.cancelled()), (40, false));
            step_with(fsdp, ids[0], &[2.0])?;
            fsdp.read_param(ids[0].1)
        });
        assert_eq!(weights, [1.0 - 4.0 - 8.0; 400], "{options:?}");
    }
}

#[test]
fn a_unit_that_communicates_is_skipped_by_no_rank() {
    let (mut spec, ids) = chain(1, [4, 100]);
    spec.communicates(ids[0].0);
    let outcome = on_ranks((cpu, 4), &spec, &Options::new().expert_groups(2), |fsdp, rank| {
        let ones = fsdp.device().zeros(DType::F32, 1, 1)?;
        let mut evaluation = fsdp.evaluate(ENDLESS)?;
        let mut done = 0;
        while !evaluation.cancel_if(rank == 3)? {
            evaluation.micro_batch()?.forward(ids[0].0, |unit| {
                unit.stream().write(ones.view(), &[1.0f32])?;
                unit.group(MeshAxis::Expert)?.start_all_reduce(ones.view())?.wait()?;
                unit.add_loss(ones.view())
            })?;
            done += 1;
        }
        Ok((done, evaluation.finish(done)?.loss()))
    });
    assert_eq!(outcome, (16, 2.0));
}

#[test]
fn a_request_after_the_last_vote_still_reaches_every_report() {
    let (spec, ids) = chain(1, [4, 100]);
    let outcome = on_ranks((cpu, 2), &spec, &Options::new(), |fsdp, rank| {
        let (done, report) = evaluate(fsdp, ids[0].0, 5, (rank == 1).then_some(2))?;
        Ok((done, report.cancelled()))
    });
    assert_eq!(outcome, (5, true));
}

#[test]
fn a_rank_that_never_asks_gets_an_error_and_can_still_finish() {
    let (spec, _) = chain(1, [4, 100]);
    on_ranks((cpu, 2), &spec, &Options::new(), |fsdp, rank| {
        let mut evaluation = fsdp.evaluate(ENDLESS)?;
        if rank == 0 {
            evaluation.cancel_if(true)?;
        } else {
            let error = (0..17).find_map(|_| evaluation.micro_batch().err()).unwrap();
            assert!(error.to_string().contains("a rank has cancelled the evaluation"), "{error}");
        }
        assert!(evaluation.finish(0)?.cancelled());
        fsdp.step(0)?.finish(0).map(drop)
    });
}

#[test]
fn a_training_step_cannot_be_cancelled() {
    let (spec, _) = chain(1, [4, 100]);
    let outcomes = try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| fsdp.step(1)?.cancel_if(true));
    assert!(outcomes[0].as_ref().unwrap_err().to_string().contains("only an evaluation can be cancelled"));
}
