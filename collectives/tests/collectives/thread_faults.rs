//! Thread ranks that fail, stall or disagree. Every rank must end, with the cause.

use std::thread::{self, sleep};
use std::time::Duration;

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldGroups, WorldInternals, WorldThreads};
use flatshard_kernels::internal::{DeviceInternals, StreamInternals};
use flatshard_kernels::{DType, Device, Error, ErrorKind, Result};

use crate::threads::cpu;

const SHORT: Duration = Duration::from_millis(300);

fn reduce(world: &World, device: &Device, len: usize, what: &str) -> Result<()> {
    let group = world.group(device, &(0..world.size()).collect::<Vec<_>>())?;
    group.all_reduce(device.stream(), device.zeros(DType::F32, 1, len)?.view(), what)?;
    device.stream().synchronize()
}

#[track_caller]
fn assert_fails(outcomes: &[Result<()>], kind: ErrorKind, text: &str) {
    for outcome in outcomes {
        let error = outcome.as_ref().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
    }
}

/// Rank 2 makes the group and then does `last`, while the others wait for it in a collective.
fn without_rank_2(timeout: Duration, last: impl Fn(&World) -> Result<()> + Sync) -> Vec<Result<()>> {
    World::run_each(World::threads_with_timeout(3, timeout), |world| {
        world.set_step(12);
        let device = cpu();
        match world.rank() {
            2 => world.group(&device, &[0, 1, 2]).and_then(|_| last(world)),
            _ => reduce(world, &device, 4, "layers.7"),
        }
    })
}

#[test]
fn an_error_reaches_every_rank_and_keeps_its_kind_at_home() {
    let outcomes = without_rank_2(World::DEFAULT_TIMEOUT, |_| Err(Error::new(ErrorKind::OutOfMemory, "no room")));
    assert_fails(&outcomes[..2], ErrorKind::Peer, "rank 2 failed at step 12: no room");
    assert_fails(&outcomes[2..], ErrorKind::OutOfMemory, "no room");
}

#[test]
fn a_panic_reaches_every_rank_with_its_message() {
    let outcomes = without_rank_2(World::DEFAULT_TIMEOUT, |_| panic!("bad index"));
    assert_fails(&outcomes[..2], ErrorKind::Peer, "rank 2 failed at step 12: panicked: bad index");
}

#[test]
fn a_rank_that_ends_early_is_named_with_the_collective() {
    let outcomes = without_rank_2(World::DEFAULT_TIMEOUT, |_| Ok(()));
    assert_fails(&outcomes[..2], ErrorKind::Peer, "rank 2 ended without joining the all-reduce of layers.7 at step 12");
}

#[test]
fn a_stalled_rank_is_named_with_the_collective() {
    let outcomes = without_rank_2(SHORT, |world| {
        loop {
            world.check()?;
            sleep(SHORT / 10);
        }
    });
    assert_fails(
        &outcomes,
        ErrorKind::Timeout,
        "rank 2 did not join the all-reduce of layers.7 within 0.3 s at step 12",
    );
}

#[test]
fn a_busy_rank_is_no_stall() {
    let outcomes = World::run_each(World::threads_with_timeout(2, SHORT), |world| {
        let busy = (world.rank() == 1).then(|| world.busy("downloading"));
        if busy.is_some() {
            sleep(3 * SHORT);
        }
        drop(busy);
        for _ in 0..12 * world.rank() {
            drop(world.busy("reading one of many files"));
            sleep(SHORT / 6);
        }
        world.exchange("the model", &[]).map(drop)
    });
    assert_eq!(outcomes, [Ok(()), Ok(())]);
}

#[test]
fn a_world_that_is_dropped_or_unwound_ends_an_exchange() {
    for (panics, expected) in
        [(false, "rank 1 ended without joining the exchange of x"), (true, "rank 1 failed: it panicked")]
    {
        let [first, second] = World::threads(2).try_into().unwrap();
        let other = thread::spawn(move || assert!(!panics, "{second:?} panics"));
        assert_fails(&[first.exchange("x", &[]).map(drop)], ErrorKind::Peer, expected);
        assert_eq!(other.join().is_err(), panics);
    }
}

#[test]
fn a_failed_device_tells_the_ranks_that_wait_for_its_collective() {
    let outcomes = World::run_threads(2, |world| {
        let device = cpu();
        let group = world.group(&device, &[0, 1])?;
        let value = device.zeros(DType::F32, 1, 1)?;
        if world.rank() == 1 {
            device.fail(Error::invalid("broken kernel"));
        }
        group.all_reduce(device.stream(), value.view(), "x")?;
        // The error is not returned, so only the dropped collective can pass it on.
        Ok(device.stream().synchronize())
    });
    assert_fails(&[outcomes[0].clone().flatten()], ErrorKind::Peer, "rank 1 failed: broken kernel");
}

#[test]
fn ranks_that_disagree_on_size_label_or_kind_are_told_how() {
    let outcomes = World::run_threads(2, |world| reduce(world, &cpu(), 4 * world.rank(), "x"));
    let expected = "rank 0 is in the all-reduce of x (0 × fp32), but rank 1 is in the all-reduce of x (4 × fp32)";
    assert_fails(&outcomes, ErrorKind::Mismatch, expected);

    let outcomes = World::run_threads(2, |world| reduce(world, &cpu(), 4, ["layers.1", "layers.2"][world.rank()]));
    assert_fails(&outcomes, ErrorKind::Mismatch, "rank 1 is in the all-reduce of layers.2");

    let outcomes = World::run_threads(2, |world| {
        let device = cpu();
        let group = world.group(&device, &[0, 1])?;
        let whole = device.zeros(DType::F32, 2, 2)?;
        match world.rank() {
            0 => group.all_gather(device.stream(), whole.view().slice(0..2)?, whole.view(), "x")?,
            _ => group.all_reduce(device.stream(), whole.view(), "x")?,
        }
        device.stream().synchronize()
    });
    assert_fails(&outcomes, ErrorKind::Mismatch, "rank 0 is in the all-gather of x");

    let outcomes = World::run_threads(2, |world| world.exchange(["a", "b"][world.rank()], &[]).map(drop));
    assert_fails(&outcomes, ErrorKind::Mismatch, "out of step");
}

#[test]
fn collectives_on_two_streams_without_an_event_between_are_refused() {
    let outcomes = World::run_threads(2, |world| {
        let device = cpu();
        let group = world.group(&device, &[0, 1])?;
        let value = device.zeros(DType::F32, 1, 1)?;
        let other = device.new_stream("b")?;
        let (open, gate) = std::sync::mpsc::channel::<()>();
        other.enqueue_host(move || gate.recv().or(Ok(())));
        group.all_reduce(&other, value.view(), "first")?;
        group.all_reduce(device.stream(), device.zeros(DType::F32, 1, 1)?.view(), "second")?;
        let outcome = device.stream().synchronize();
        drop(open);
        outcome
    });
    for outcome in outcomes {
        let error = outcome.unwrap_err().to_string();
        assert!(error.contains("the all-reduce of second started before the all-reduce of first"), "{error}");
    }
}

#[test]
fn a_cycle_of_groups_lists_what_each_rank_waits_in() {
    let outcomes = World::run_each(World::threads_with_timeout(2, SHORT), |world| {
        let device = cpu();
        let groups = [world.group(&device, &[0, 1])?, world.group(&device, &[1, 0])?];
        groups[world.rank()].all_reduce(
            device.stream(),
            device.zeros(DType::F32, 1, 1)?.view(),
            ["a", "b"][world.rank()],
        )?;
        device.stream().synchronize()
    });
    assert_fails(&outcomes, ErrorKind::Timeout, "rank 0 in the all-reduce of a, rank 1 in the all-reduce of b");
}

#[test]
fn groups_that_do_not_fit_together_are_refused() {
    let outcomes = World::run_threads(2, |world| {
        world.group(&cpu(), [&[0, 1][..], &[1]][world.rank()]).and(world.exchange("x", &[])).map(drop)
    });
    assert_fails(&outcomes, ErrorKind::Mismatch, "rank 1 lists other members");
    for members in [&[][..], &[1], &[0, 0], &[0, 7]] {
        assert_fails(&[World::alone().group(&cpu(), members).map(drop)], ErrorKind::InvalidInput, "is no group");
    }
}

#[test]
fn different_settings_are_named_on_every_rank() {
    let agree = |settings: [&[(&str, &str)]; 3]| {
        World::run_threads(3, |world| {
            let own: Vec<_> =
                settings[world.rank()].iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
            Ok(world.agree("the options", &own))
        })
        .into_iter()
        .map(Result::flatten)
        .collect::<Vec<_>>()
    };
    let usual = &[("lr", "0.1"), ("seed", "1")][..];
    assert_eq!(agree([usual; 3]), [Ok(()), Ok(()), Ok(())]);
    let expected = "rank 0 and rank 2 differ in the options: lr is 0.1 and 0.2, seed is 1 and absent";
    assert_fails(&agree([usual, usual, &[("lr", "0.2")]]), ErrorKind::Mismatch, expected);
    assert_fails(
        &agree([usual, &[("seed", "1"), ("lr", "0.1")], usual]),
        ErrorKind::Mismatch,
        "where the other has seed",
    );
}
