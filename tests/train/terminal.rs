//! What a terminal of 80 columns shows, as an emulator draws it.

use std::fs::File;
use std::io::Read;
use std::os::fd::FromRawFd;

use crate::support::{Folder, token_file};

const COLUMNS: u16 = 80;
const ROWS: u16 = 200;

fn terminal() -> (File, File) {
    let size = libc::winsize { ws_row: ROWS, ws_col: COLUMNS, ws_xpixel: 0, ws_ypixel: 0 };
    let [mut screen, mut program] = [0; 2];
    // SAFETY: the pointers are live or null, and the two new descriptors belong to nothing else.
    unsafe {
        assert_eq!(libc::openpty(&mut screen, &mut program, std::ptr::null_mut(), std::ptr::null(), &size), 0);
        let [screen, program] = [screen, program].map(|descriptor| File::from_raw_fd(descriptor));
        // A clone is closed in the programs that other tests start.
        (screen.try_clone().unwrap(), program.try_clone().unwrap())
    }
}

#[test]
fn no_line_wraps_the_time_left_shows_and_no_bar_is_left_behind() {
    let folder = Folder::new();
    folder.write("a.npy", token_file((0..4000).map(|at| at % 7)));
    folder.write("b.npy", token_file((0..4000).map(|at| at % 9)));
    let (mut screen, program) = terminal();
    let mut command = folder.command(
        "train --data-path 1 a.npy 1 b.npy --split 9,1 --seq-length 16 --train-iters 30 --eval-interval 10 --peak-tflops 1 \
         --precision fp16 --save a-folder-with-a-name-that-is-long --save-interval 7",
    );
    command.env("TERM", "xterm").stdout(program.try_clone().unwrap()).stderr(program);
    let mut child = command.spawn().unwrap();
    drop(command);
    let mut bytes = Vec::new();
    // A terminal that nobody writes to any more ends with an error.
    let _ = screen.read_to_end(&mut bytes);
    assert!(child.wait().unwrap().success());

    let mut emulator = vt100::Parser::new(ROWS, COLUMNS, 0);
    let mut bars = Vec::new();
    for piece in bytes.split_inclusive(|&byte| byte == b'\r') {
        emulator.process(piece);
        bars.extend(emulator.screen().rows(0, COLUMNS).filter(|row| row.contains("/30 [=")));
    }
    assert!(!bars.is_empty() && bars.iter().all(|bar| bar.trim_end().ends_with(" left")), "{bars:#?}");
    let text = emulator.screen().contents();
    assert!((0..ROWS).all(|row| !emulator.screen().row_wrapped(row)), "{text}");
    assert!(text.contains("saved step 28") && text.contains(" on b.npy") && !text.contains("/30 ["), "{text}");
    let steps = Vec::from_iter(text.lines().filter(|line| line.starts_with("step ")));
    assert!(steps.len() >= 4 && steps.iter().all(|line| line.contains("loss") && line.ends_with(" left")), "{text}");
}
