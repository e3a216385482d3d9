use std::time::Duration;

use crate::device::DeviceInternals;
use crate::stream::StreamInternals;
use crate::tensor::TensorInternals;
use crate::test_support::on_both_devices;
use crate::{DType, Device, ErrorKind};

fn strided_copies_move_only_their_columns(device: &Device) {
    let from = device.tensor(&[1u32, 2, 3, 4, 5, 6], 2, 3).unwrap();
    let to = device.zeros(DType::U32, 2, 4).unwrap();
    let stream = device.stream();
    stream.copy(from.view().slice_cols(1..3).unwrap(), to.view().slice_cols(0..2).unwrap()).unwrap();
    assert_eq!(stream.read::<u32>(to.view()).unwrap(), [2, 3, 0, 0, 5, 6, 0, 0]);
    assert_eq!(stream.read::<u32>(to.view().slice_cols(1..3).unwrap()).unwrap(), [3, 0, 6, 0]);
}

fn a_write_larger_than_the_staging_ring_arrives_whole(device: &Device) {
    let values: Vec<u32> = (0..5_000_003).collect();
    let tensor = device.tensor(&values, 1, values.len()).unwrap();
    assert!(device.stream().read::<u32>(tensor.view()).unwrap() == values);
}

fn only_a_wait_orders_two_streams(device: &Device) {
    let slow = device.new_stream("slow").unwrap();
    let event = device.new_event().unwrap();
    let overtakes = |milliseconds| {
        let one = device.tensor(&[1u32], 1, 1).unwrap();
        let cell = device.zeros(DType::U32, 1, 1).unwrap();
        // SAFETY: the pause keeps the first read from the copy, and the event orders the second.
        let cell = unsafe { cell.for_all_streams() };
        slow.delay(Duration::from_millis(milliseconds)).unwrap();
        slow.copy(one.view(), cell.view()).unwrap();
        slow.record(&event).unwrap();
        let early = device.stream().read::<u32>(cell.view()).unwrap();
        device.stream().wait(&event).unwrap();
        assert_eq!(device.stream().read::<u32>(cell.view()).unwrap(), [1]);
        early == [0]
    };
    // A busy machine, or another test's call of the driver, can hold the first read up for longer than a pause.
    assert!([400, 400, 800, 1600, 3200].into_iter().any(overtakes));
}

fn a_tensor_belongs_to_the_first_stream_that_works_on_it(device: &Device) {
    let side = device.new_stream("side").unwrap();
    let tensor = device.tensor(&[1u32, 2], 1, 2).unwrap();
    side.write(tensor.view().slice(0..1).unwrap(), &[3u32]).unwrap();
    let rest = tensor.view().slice(1..2).unwrap();
    let own = device.zeros(DType::U32, 1, 1).unwrap();
    for refused in [device.stream().write(rest, &[4u32]), device.stream().copy(rest, own.view())] {
        assert!(refused.unwrap_err().to_string().contains("belongs to another stream than `compute`"));
    }
    assert_eq!(side.clone().read::<u32>(tensor.view()).unwrap(), [3, 2]);
}

fn a_copy_from_a_second_device_on_the_same_processor_is_refused(device: &Device) {
    let second = if device.is_cuda() { Device::cuda(0).unwrap() } else { Device::cpu() };
    let [from, to] = [&second, device].map(|device| device.zeros(DType::F32, 1, 4).unwrap());
    assert!(device.stream().copy(from.view(), to.view()).unwrap_err().to_string().contains("another device"));
}

fn a_host_buffer_waits_for_its_copies(device: &Device) {
    let tensor = device.tensor(&[7u8, 8], 1, 2).unwrap();
    let mut buffer = device.host_buffer(3).unwrap();
    device.stream().delay(Duration::from_millis(20)).unwrap();
    buffer.copy_from(device.stream(), tensor.view(), 1).unwrap();
    assert_eq!(buffer.bytes().unwrap()[1..], [7, 8]);
}

on_both_devices!(
    strided_copies_move_only_their_columns,
    a_write_larger_than_the_staging_ring_arrives_whole,
    only_a_wait_orders_two_streams,
    a_tensor_belongs_to_the_first_stream_that_works_on_it,
    a_copy_from_a_second_device_on_the_same_processor_is_refused,
    a_host_buffer_waits_for_its_copies
);

#[test]
fn a_panic_in_a_job_fails_every_later_wait() {
    let device = Device::cpu();
    device.stream().enqueue_host(|| panic!("broken kernel"));
    let error = device.stream().synchronize().unwrap_err();
    assert_eq!((error.kind(), error.to_string().contains("broken kernel")), (ErrorKind::Device, true));
    assert_eq!(device.new_stream("other").unwrap().synchronize(), Err(error));
}

#[test]
fn memory_is_counted_until_it_is_dropped() {
    let device = Device::cpu();
    drop(device.zeros(DType::BF16, 3, 5).unwrap());
    assert_eq!((device.memory().bytes, device.memory().peak_bytes, device.memory().allocations), (0, 30, 1));
    assert_eq!(device.zeros(DType::F32, 1 << 30, 1 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
}
