//! What a new user sees.

use crate::support::{Folder, column, succeed};

#[test]
fn with_no_model_or_data_two_ranks_learn_the_built_in_text() {
    let folder = Folder::new();
    let (stdout, stderr) =
        succeed(&mut folder.command("train --train-iters 30 --seq-length 32 --metrics runs/metrics.jsonl"));
    assert_eq!((stdout.lines().count(), stderr.matches("ranks: 2 x CPU, fp32").count()), (30, 1), "{stdout}{stderr}");
    let losses = column(&folder.path("runs/metrics.jsonl"), "loss");
    assert!(losses[0] > 5.0 && losses[29] < 3.2, "{losses:?}");
}

#[test]
fn data_show_marks_what_counts_and_says_what_was_cut() {
    let folder = Folder::new();
    let chat = |reply| {
        format!(
            r#"{{"messages": [{{"role": "user", "content": "Hi"}}, {{"role": "assistant", "content": "{reply}"}}]}}"#
        )
    };
    folder.write("chats.jsonl", [chat("Ahoy"), chat("A very long reply")].join("\n"));
    let (stdout, stderr) =
        succeed(&mut folder.command("data show --data-path chats.jsonl --seq-length 25 --no-shuffle"));
    let want = "--- sample 1: 5 of 24 tokens count, shown ⟦so⟧\nuser: Hi<|end|>assistant: ⟦Ahoy<|end|>⟧\n\
                --- sample 2: 6 of 25 tokens count, shown ⟦so⟧\nuser: Hi<|end|>assistant: ⟦A very⟧\n";
    assert_eq!(stdout, want);
    assert!(stderr.contains("1 of 2 samples are cut short"), "{stderr}");
}

#[test]
fn folders_with_numbers_for_names_are_no_blend() {
    let folder = Folder::new();
    folder.write("2023/a.txt", "old");
    folder.write("2024/a.txt", "new");
    folder.write("b.txt", "other");
    let (shown, _) = succeed(&mut folder.command("data show --no-shuffle --data-path 2023 2024"));
    assert!(shown.contains("ld<|end|>new"), "{shown}");
    assert!(folder.refusal("data show --data-path 2023 b.txt").ends_with("write +2023 or ./2023"));
    folder.run("data show --data-path +2023 b.txt");
}

#[test]
fn the_short_help_fits_on_a_screen_and_names_only_real_flags() {
    let [short, long] = ["train -h", "train --help"].map(|words| succeed(&mut Folder::new().command(words)).0);
    assert!(short.lines().count() <= 40 && short.lines().all(|line| line.len() <= 100), "{short}");
    let common = Vec::from_iter(short.lines().filter_map(|line| line.strip_prefix("  --")?.split("  ").next()));
    assert!(common.len() > 10, "{short}");
    for flag in common {
        assert!(long.contains(&format!("      --{flag}\n")), "{flag}");
    }
}

#[test]
fn the_last_of_a_repeated_flag_counts() {
    let folder = Folder::new();
    folder.run("train --seq-length 8 --lr-warmup-iters 0 --lr 1 --train-iters 9 --metrics m --lr 0.25 --train-iters 1");
    assert_eq!(column(&folder.path("m"), "lr"), [0.25]);
}
