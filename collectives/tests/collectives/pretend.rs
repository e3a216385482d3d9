//! A lone rank that pretends to have company.

use std::time::{Duration, Instant};

use flatshard_collectives::internal::{WorldGroups, WorldInternals};
use flatshard_collectives::{Collective, World};
use flatshard_kernels::{DType, Device};

fn collectives_fill_their_outputs_from_this_rank(device: &Device) {
    // With a link, a GPU has one way for whole 16-byte vectors and another for the rest.
    for (link, len) in [(None, 3), (Some(1e9), 3), (None, 100_000), (Some(1e9), 100_000)] {
        let world = World::alone().pretend(4, link).unwrap();
        assert_eq!((world.rank(), world.size(), world.is_pretended()), (0, 4, true));
        assert_eq!(world.exchange("a byte", &[7]).unwrap(), [[7]; 4]);
        let group = world.for_new_engine().group(device, &[0, 1, 3]).unwrap();
        let stream = device.stream();
        let values: Vec<f32> = (0..3 * len).map(|i| i as f32).collect();
        let own = &values[..len];
        let whole = device.tensor(&values, 3, len).unwrap();
        let [part, gathered, exchanged] = [1, 3, 3].map(|rows| device.zeros(DType::F32, rows, len).unwrap());

        group.all_reduce(stream, whole.view(), "test").unwrap();
        group.reduce_scatter(stream, whole.view(), part.view(), "test").unwrap();
        group.all_gather(stream, part.view(), gathered.view(), "test").unwrap();
        group.all_to_all(stream, whole.view(), exchanged.view(), "test").unwrap();
        assert!(stream.read::<f32>(whole.view()).unwrap() == values);
        let skipped = if len > 3 { 16_384 } else { 0 };
        let absent = [&own[len - skipped..], &own[skipped..]].concat();
        assert!(stream.read::<f32>(gathered.view()).unwrap() == [own, &absent, &absent].concat());
        assert!(stream.read::<f32>(exchanged.view()).unwrap() == own.repeat(3));
        assert_eq!(group.traffic().bytes(Collective::AllGather), 8 * len as u64);
    }
}

fn the_link_is_no_faster_than_its_speed(device: &Device) {
    let group = World::alone().pretend(2, Some(1e5)).unwrap().group(device, &[0, 1]).unwrap();
    let whole = device.zeros(DType::F32, 2, 1000).unwrap();
    // The first round also compiles the kernel.
    for _ in 0..2 {
        let begun = Instant::now();
        group.all_gather(device.stream(), whole.view().slice(0..1000).unwrap(), whole.view(), "test").unwrap();
        device.stream().synchronize().unwrap();
        assert!(begun.elapsed() >= Duration::from_millis(39));
    }
}

#[test]
fn pretended_collectives_on_a_cpu() {
    collectives_fill_their_outputs_from_this_rank(&Device::cpu());
    the_link_is_no_faster_than_its_speed(&Device::cpu());
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn pretended_collectives_on_cuda() {
    collectives_fill_their_outputs_from_this_rank(&Device::cuda(0).unwrap());
    the_link_is_no_faster_than_its_speed(&Device::cuda(0).unwrap());
}

#[test]
fn only_a_lone_rank_can_pretend_and_only_the_possible() {
    assert!(World::threads(2)[0].pretend(4, None).is_err());
    for (size, link) in [(0, None), (usize::MAX, None), (2, Some(0.0)), (2, Some(f64::NAN))] {
        assert!(World::alone().pretend(size, link).is_err());
    }
    let world = World::alone().pretend(2, None).unwrap();
    assert!(world.group(&Device::cpu(), &[1]).is_err() && world.group(&Device::cpu(), &[0, 2]).is_err());
}
