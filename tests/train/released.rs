//! A run that the first release saved, which every later one must go on with. Never write its files again.

use std::path::Path;

use crate::support::{Folder, column, succeed};

/// It was saved by these flags on two ranks, after step 3.
const RUN: &str = "train --data-path @tokens.npy --seq-length 16 --global-batch-size 4 --train-iters 6 --lr 0.05";

#[test]
fn a_run_of_the_first_release_goes_on_as_if_unbroken() {
    let (folder, released) = (Folder::new(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released"));
    let train = |flags, name| succeed(folder.command(&format!("{RUN} {flags}")).arg(released.join(name))).1;
    train("--metrics unbroken --model", "config.json");
    let notes = train("--metrics resumed --load", "run");
    assert!(notes.contains("resuming after step 3") && !notes.contains("differently"), "{notes}");
    for key in ["step", "lr", "loss", "grad_norm"] {
        let [got, want] = ["resumed", "unbroken"].map(|name| column(&folder.path(name), key));
        let close = got.iter().zip(&want[3..]).all(|(got, want)| (got - want).abs() <= 1e-4 * want);
        assert!(close && got.len() == 3, "{key}: {got:?} is not the end of {want:?}");
    }
}
