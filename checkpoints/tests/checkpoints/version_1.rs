//! A checkpoint written by the first release, which every later one must open. Never write its files again.

use std::path::Path;

use flatshard_checkpoints::{Checkpoint, DType};

#[test]
fn the_committed_checkpoint_of_version_1_opens() {
    let checkpoint = Checkpoint::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/version-1")).unwrap();
    assert_eq!((checkpoint.step(), checkpoint.verify(&mut |_| ())), (100, vec![]));
    assert_eq!(checkpoint.file("state.json").unwrap().unwrap(), b"{\"samples\":800}");
    // Each element holds its own flat index.
    for (name, dtype, shape) in [
        ("weights/flat", DType::F32, &[5, 7][..]),
        ("weights/columns", DType::F32, &[4, 6]),
        ("weights/narrow", DType::BF16, &[9]),
        ("weights/scalar", DType::F32, &[]),
        ("weights/empty", DType::F32, &[0, 3]),
    ] {
        let tensor = checkpoint.tensor(name).unwrap();
        assert_eq!((tensor.dtype, tensor.shape), (dtype, shape));
        let mut values = vec![f32::NAN; tensor.elements() as usize];
        checkpoint.read_f32(name, 0, &mut values).unwrap();
        assert!(values.iter().enumerate().all(|(index, &value)| value == index as f32), "{name}: {values:?}");
    }
}
