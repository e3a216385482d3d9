//! Every collective against answers computed on the host. One body serves every backend.

use flatshard_collectives::internal::WorldGroups;
use flatshard_collectives::{Group, World};
use flatshard_kernels::{DType, Device, Result, bf16};

/// Part lengths: none, fewer than the ranks, odd, and more than one round of shared memory.
pub const SMALL: &[usize] = &[0, 1, 5, 1031];
pub const LARGE: &[usize] = &[300_007];

/// A small integer that depends on the rank and the position, so that sums are exact in any order.
fn value(rank: usize, position: usize) -> f32 {
    ((rank * 31 + position * 7 + position / 13) % 101) as f32 - 50.0
}

fn values(rank: usize, positions: std::ops::Range<usize>) -> Vec<f32> {
    positions.map(|position| value(rank, position)).collect()
}

fn sums(group: &Group, positions: std::ops::Range<usize>) -> Vec<f32> {
    positions.map(|position| group.members().iter().map(|rank| value(*rank, position)).sum()).collect()
}

pub fn check_every_collective(world: &World, device: &Device, group: &Group, lengths: &[usize]) -> Result<()> {
    let stream = device.stream();
    let rank = world.rank();
    let size = group.size();
    let tensor = |values: &[f32]| device.tensor(values, 1, values.len());
    for &len in lengths {
        let own = group.index() * len..(group.index() + 1) * len;
        let gathered: Vec<_> = group.members().iter().flat_map(|rank| values(*rank, 0..len)).collect();
        let part = tensor(&values(rank, 0..len))?;
        let whole = device.zeros(DType::F32, size, len)?;
        group.all_gather(stream, part.view(), whole.view(), "apart")?;
        assert!(stream.read::<f32>(whole.view())? == gathered, "all-gather of {len}");

        let whole = device.zeros(DType::BF16, size, len)?;
        let narrow = |values: &[f32]| values.iter().copied().map(bf16::from_f32).collect::<Vec<_>>();
        stream.write(whole.view().slice(own.clone())?, &narrow(&values(rank, 0..len)))?;
        group.all_gather(stream, whole.view().slice(own.clone())?, whole.view(), "in place")?;
        assert!(stream.read::<bf16>(whole.view())? == narrow(&gathered), "all-gather in place of {len}");

        let whole = tensor(&values(rank, 0..size * len))?;
        let swapped = device.zeros(DType::F32, size, len)?;
        group.all_to_all(stream, whole.view(), swapped.view(), "apart")?;
        let expected: Vec<_> = group.members().iter().flat_map(|rank| values(*rank, own.clone())).collect();
        assert!(stream.read::<f32>(swapped.view())? == expected, "all-to-all of {len}");

        check_unequal_all_to_all(device, group, len)?;

        group.reduce_scatter(stream, whole.view(), part.view(), "apart")?;
        assert!(stream.read::<f32>(part.view())? == sums(group, own.clone()), "reduce-scatter of {len}");
        assert!(stream.read::<f32>(whole.view())? == values(rank, 0..size * len), "the send buffer changed");
        group.reduce_scatter(stream, whole.view(), whole.view().slice(own.clone())?, "in place")?;
        assert!(stream.read::<f32>(whole.view().slice(own.clone())?)? == sums(group, own), "in place of {len}");

        let buffer = tensor(&values(rank, 0..len))?;
        group.all_reduce(stream, buffer.view(), "floats")?;
        assert!(stream.read::<f32>(buffer.view())? == sums(group, 0..len), "all-reduce of {len}");

        let wide = |values: Vec<f32>| values.iter().map(|value| *value as i64 * ((1 << 50) + 1)).collect::<Vec<_>>();
        let buffer = device.tensor(&wide(values(rank, 0..len)), 1, len)?;
        group.all_reduce(stream, buffer.view(), "integers")?;
        assert!(stream.read::<i64>(buffer.view())? == wide(sums(group, 0..len)), "all-reduce of {len} integers");
    }
    Ok(())
}

/// Parts of up to `len`, of which some are empty. The last member neither sends nor receives.
fn check_unequal_all_to_all(device: &Device, group: &Group, len: usize) -> Result<()> {
    let size = group.size();
    let split = |from: usize, to: usize| {
        if size > 2 && from.max(to) == size - 1 { 0 } else { len * ((from + 2 * to + 1) % 3) / 2 }
    };
    let splits = Vec::from_iter((0..size).map(|from| Vec::from_iter((0..size).map(|to| split(from, to)))));
    let own = group.index();
    let sent = values(own, 0..splits[own].iter().sum());
    let expected = Vec::from_iter((0..size).flat_map(|from| {
        let start = splits[from][..own].iter().sum();
        values(from, start..start + splits[from][own])
    }));
    let send = device.tensor(&sent, 1, sent.len())?;
    let received = device.zeros(DType::F32, 1, expected.len())?;
    group.unequal_all_to_all(device.stream(), send.view(), received.view(), &splits, "unequal parts")?;
    assert!(device.stream().read::<f32>(received.view())? == expected, "unequal all-to-all of {len}");
    Ok(())
}

/// The whole world, then ranks of one parity in falling order, then the world again from the cache.
pub fn check_world_and_halves(world: &World, device: &Device, lengths: &[usize]) -> Result<()> {
    let all: Vec<_> = (0..world.size()).collect();
    let half: Vec<_> = all.iter().rev().copied().filter(|rank| rank % 2 == world.rank() % 2).collect();
    for (members, lengths) in [(&all, lengths), (&half, lengths), (&all, &[3][..])] {
        check_every_collective(world, device, &world.group(device, members)?, lengths)?;
    }
    Ok(())
}
