//! Thread ranks that behave.

use std::time::Duration;

use flatshard_collectives::internal::{WorldGroups, WorldInternals};
use flatshard_collectives::{Collective, World};
use flatshard_kernels::internal::StreamInternals;
use flatshard_kernels::{DType, Device, ErrorKind, Result};

use crate::answers::{LARGE, SMALL, check_world_and_halves};

pub fn cpu() -> Device {
    Device::cpu_with_threads(1)
}

pub fn all_succeed<T: Send>(size: usize, body: impl Fn(&World) -> Result<T> + Sync) -> Vec<T> {
    World::run_threads(size, body).into_iter().map(Result::unwrap).collect()
}

#[test]
fn every_collective_is_right_on_1_to_8_ranks() {
    for size in 1..=8 {
        all_succeed(size, |world| check_world_and_halves(world, &cpu(), SMALL));
    }
    all_succeed(3, |world| check_world_and_halves(world, &cpu(), LARGE));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn every_collective_is_right_between_threads_on_cuda() {
    for size in [1, 2, 3, 8] {
        all_succeed(size, |world| check_world_and_halves(world, &world.gpu()?, SMALL));
    }
    all_succeed(3, |world| check_world_and_halves(world, &world.gpu()?, LARGE));
}

/// The slow rank reads late, and the fast one overwrites its buffer as soon as its own stream lets it.
fn a_buffer_is_free_only_after_everybody_has_read_it(device: fn(&World) -> Result<Device>) {
    let gathered = all_succeed(2, |world| {
        let device = device(world)?;
        let group = world.group(&device, &[0, 1])?;
        let stream = device.stream();
        let part = device.zeros(DType::U32, 1, 1)?;
        let whole = device.zeros(DType::U32, 1, 2)?;
        stream.delay(Duration::from_millis(30 * world.rank() as u64))?;
        stream.write(part.view(), &[world.rank() as u32 + 1])?;
        group.all_gather(stream, part.view(), whole.view(), "part")?;
        stream.write(part.view(), &[99u32])?;
        stream.read::<u32>(whole.view())
    });
    assert_eq!(gathered, [[1, 2], [1, 2]]);
}

#[test]
fn a_slow_rank_sends_and_receives_the_right_values() {
    a_buffer_is_free_only_after_everybody_has_read_it(|_| Ok(cpu()));
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_slow_rank_sends_and_receives_the_right_values_on_cuda() {
    a_buffer_is_free_only_after_everybody_has_read_it(World::gpu);
}

#[test]
fn the_cpu_adds_in_the_order_of_the_members() {
    let sum_in_order = |members: [usize; 3]| {
        all_succeed(3, |world| {
            let device = cpu();
            let value = device.tensor(&[[1e8f32, -1e8, 1.0][world.rank()]], 1, 1)?;
            world.group(&device, &members)?.all_reduce(device.stream(), value.view(), "value")?;
            Ok(device.stream().read::<f32>(value.view())?[0])
        })
    };
    assert_eq!(sum_in_order([0, 1, 2]), [1.0; 3]);
    assert_eq!(sum_in_order([2, 1, 0]), [0.0; 3]);
}

#[test]
fn traffic_counts_what_a_ring_sends_and_nothing_for_one_member() {
    all_succeed(4, |world| {
        let device = cpu();
        let part = device.zeros(DType::F32, 1, 10)?;
        let whole = device.zeros(DType::F32, 4, 10)?;
        let all = world.group(&device, &[0, 1, 2, 3])?;
        let own = world.group(&device, &[world.rank()])?;
        all.all_gather(device.stream(), part.view(), whole.view(), "x")?;
        all.all_reduce(device.stream(), whole.view(), "x")?;
        own.all_reduce(device.stream(), whole.view(), "x")?;
        let traffic = all.traffic();
        assert_eq!((traffic.count(Collective::AllGather), traffic.bytes(Collective::AllGather)), (1, 120));
        assert_eq!((traffic.bytes(Collective::AllReduce), traffic.total_bytes()), (240, 360));
        assert_eq!(own.traffic(), Default::default());
        device.stream().synchronize()
    });
}

#[test]
fn engines_on_separate_devices_keep_their_collectives_in_one_order() {
    let sums = all_succeed(2, |world| {
        let devices = [cpu(), cpu()];
        let groups =
            [world.for_new_engine().group(&devices[0], &[0, 1])?, world.for_new_engine().group(&devices[1], &[0, 1])?];
        let values = [devices[0].tensor(&[1i64], 1, 1)?, devices[1].tensor(&[10i64], 1, 1)?];
        devices[0].stream().delay(Duration::from_millis(30))?;
        for engine in [0, 1, 0, 1] {
            groups[engine].all_reduce(devices[engine].stream(), values[engine].view(), "value")?;
        }
        Ok([devices[0].stream().read::<i64>(values[0].view())?, devices[1].stream().read(values[1].view())?].concat())
    });
    assert_eq!(sums, [[4, 40], [4, 40]]);
}

#[test]
fn channels_have_an_order_of_their_own() {
    all_succeed(3, |world| {
        let first = world.channel("save")?;
        let second = world.channel("save")?;
        let rank = world.rank() as u8;
        std::thread::scope(|scope| {
            let first = scope.spawn(|| first.reduce("sizes", vec![rank], &mut |all| all.concat()));
            let second = scope.spawn(|| second.reduce("sizes", vec![rank + 10], &mut |all| all.concat()));
            assert_eq!(world.exchange("main", &vec![7; rank.into()])?, [vec![], vec![7], vec![7, 7]]);
            assert_eq!(first.join().unwrap()?, [0, 1, 2]);
            assert_eq!(second.join().unwrap()?, [10, 11, 12]);
            Ok(())
        })
    });
}

#[test]
fn a_rank_may_leave_while_others_work_in_a_group_without_it() {
    let sums = all_succeed(3, |world| {
        let device = cpu();
        let group = world.group(&device, if world.rank() == 0 { &[0] } else { &[1, 2] })?;
        let value = device.tensor(&[1i64], 1, 1)?;
        device.stream().delay(Duration::from_millis(20 * world.rank() as u64))?;
        group.all_reduce(device.stream(), value.view(), "value")?;
        Ok(device.stream().read::<i64>(value.view())?[0])
    });
    assert_eq!(sums, [1, 2, 2]);
}

#[test]
fn buffers_that_cannot_work_are_refused_and_the_group_goes_on() {
    all_succeed(2, |world| {
        let device = cpu();
        let group = world.group(&device, &[0, 1])?;
        let s = device.stream();
        let floats = device.zeros(DType::F32, 2, 4)?;
        let halves = device.zeros(DType::BF16, 2, 4)?;
        let floats = floats.view();
        let halves = halves.view();
        let refusals = [
            (group.all_reduce(s, halves, "x"), "fp32 or i64"),
            (group.all_reduce(s, floats.read_only(), "x"), "read-only"),
            (group.all_reduce(s, floats.slice_cols(0..2)?, "x"), "contiguous"),
            (group.all_gather(s, halves.slice(0..4)?, floats, "x"), "one type"),
            (group.all_gather(s, floats.slice(0..3)?, floats, "x"), "split evenly"),
            (group.all_gather(s, floats.slice(1..5)?, floats, "x"), "overlap"),
            (group.all_to_all(s, floats, floats, "x"), "overlap"),
        ];
        for (outcome, expected) in refusals {
            let error = outcome.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(expected), "{error}");
        }
        group.all_reduce(s, floats, "x")?;
        s.synchronize()
    });
}
