//! Megatron's command lines, against what `scripts/make_megatron_fixtures.py` recorded.

use std::fs;

use serde_json::Value;

use crate::support::{Folder, column, fixture, succeed};

const GPT: &str = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 9 --seq-length 9 \
                   --tokenizer-type NullTokenizer --vocab-size 10000";

fn recorded(name: &str) -> Vec<Value> {
    let text = fs::read_to_string(fixture("../megatron").join(name)).unwrap();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

fn assert_close(got: &[f64], want: &[f64], tolerance: f64) {
    let is_close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance * want.abs());
    assert!(is_close && got.len() == want.len(), "{got:?} is not {want:?}");
}

fn document_lengths(file: u32) -> Vec<u32> {
    (0..50 + 5 * file).map(|document| (7 * document + file) % 23).collect()
}

fn index_of(lengths: &[u32]) -> Vec<u8> {
    let count = lengths.len() as u64;
    let offsets = lengths.iter().scan(0, |end, &length| Some(std::mem::replace(end, *end + 2 * u64::from(length))));
    let mut index = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0\x08".to_vec();
    index.extend([count, count + 1].into_iter().flat_map(u64::to_le_bytes));
    index.extend(lengths.iter().flat_map(|length| length.to_le_bytes()));
    index.extend(offsets.chain(0..=count).flat_map(u64::to_le_bytes));
    index
}

/// With the data sets `d0` to `d8`, as the script has them.
fn folder_with_data() -> Folder {
    let folder = Folder::new();
    for file in 0..9 {
        let lengths = document_lengths(file);
        folder.write(&format!("d{file}.idx"), index_of(&lengths));
        let tokens = (1000 * file..).take(lengths.iter().sum::<u32>() as usize);
        folder.write(&format!("d{file}.bin"), Vec::from_iter(tokens.flat_map(|token| (token as u16).to_le_bytes())));
    }
    folder
}

/// Each with its last target.
fn samples(folder: &Folder, flags: &str) -> Vec<Vec<u64>> {
    let shown = succeed(&mut folder.command(&format!("data show --json {flags}"))).0;
    let tokens = |sample: Value| {
        let last = sample["targets"].as_array().unwrap().last();
        sample["tokens"].as_array().unwrap().iter().chain(last).map(|token| token.as_u64().unwrap()).collect()
    };
    shown.lines().map(|line| tokens(line.parse().unwrap())).collect()
}

#[test]
fn samples_equal_those_of_megatrons_data_sets() {
    let folder = folder_with_data();
    for case in recorded("orders.jsonl") {
        let flags = case["flags"].as_str().unwrap();
        let samples = samples(
            &folder,
            &format!("{GPT} {flags} --global-batch-size {} --train-iters 1 --step 1", case["samples"]),
        );
        let text = String::from_iter(samples.iter().map(|tokens| format!("{tokens:?}")));
        assert_eq!(u64::from(crc32fast::hash(text.as_bytes())), case["crc32"], "{flags}");
    }
}

#[test]
fn the_librarys_loader_has_that_order_too() -> flatshard::Result<()> {
    let folder = folder_with_data();
    let builder = flatshard::data::DataLoader::builder([folder.path("d1")], 5).cache_path(folder.path("cache"));
    let builder = builder.model_size(10_000, 9).seed(7).train_samples(150).megatron_order(true);
    let step = builder.build(&flatshard::World::alone(), &flatshard::Device::cpu())?.next_step()?.unwrap();
    let got =
        Vec::from_iter(step.micro_batches().iter().flat_map(|batch| batch.tokens()).map(|&token| u64::from(token)));
    let want =
        samples(&folder, &format!("{GPT} --data-path d1 --seed 7 --global-batch-size 5 --train-iters 30 --step 1"));
    assert_eq!(got, Vec::from_iter(want.iter().flat_map(|sample| sample[..9].to_vec())));
    Ok(())
}

#[test]
fn a_run_keeps_megatrons_order_and_split_when_it_is_resumed_and_made_longer() {
    let folder = folder_with_data();
    let case = &recorded("orders.jsonl")[1];
    let job = format!("{GPT} {} --global-batch-size 5 --lr 1e-2", case["flags"].as_str().unwrap());
    let train = format!("train {job} --save run --load run --use-megatron-fsdp --no-load-rng");
    folder.run(&format!("{train} --train-iters 30 --exit-interval 2 --no-load-optim --weight-decay 0.3"));
    let other_size = folder.refusal(&format!("{train} --make-vocab-size-divisible-by 4096"));
    assert!(other_size.contains("(--padded-vocab-size 10112 keeps it)"), "{other_size}");
    assert!(folder.refusal(&format!("{train} --train-iters 30 --no-load-optim")).contains("would reset the optimizer"));
    assert!(folder.refusal(&format!("{train} --train-iters 30 --seed 8")).contains("samples may come again"));
    let said = folder.run(&format!("{train} --train-iters 90 --exit-interval 3 --nproc-per-node 2"));
    assert!(said.contains("--train-iters was 30") && !said.contains("--weight-decay"), "{said}");
    for step in [1, 20] {
        let want = samples(&folder, &format!("{job} --train-iters 30 --step {step}"));
        assert_eq!(samples(&folder, &format!("--load run --step {step}")), want);
    }

    let [first, end] = [0, 1].map(|edge| case["held_out_documents"][0][edge].as_u64().unwrap() as usize);
    let held_out: u32 = document_lengths(1)[first..end].iter().sum();
    let evaluation = succeed(&mut folder.command("eval --load run")).0;
    assert!(evaluation.contains(&format!("| {} tokens", held_out - 1)), "{evaluation}");
    folder.run("checkpoint export run model");
    assert!(fs::read_to_string(folder.path("model/config.json")).unwrap().contains("GPT2LMHeadModel"));

    folder.write("theirs/latest_checkpointed_iteration.txt", "7");
    assert!(folder.refusal(&format!("train {job} --load theirs --save theirs")).contains("checkpoint import theirs"));
}

#[test]
fn a_padding_token_does_not_count_unless_it_also_ends_texts() {
    let folder = folder_with_data();
    folder.write("m/tokenizer.json", fs::read(fixture("../chat-model/tokenizer.json")).unwrap());
    let mut config: Value = fs::read_to_string(fixture("llama/config.json")).unwrap().parse().unwrap();
    config["vocab_size"] = 1000.into();
    folder.write("m/config.json", config.to_string());
    let shown = |eos: &str| {
        folder.write("m/tokenizer_config.json", format!(r#"{{"eos_token": "{eos}", "pad_token": "<|end|>"}}"#));
        let job = "--model m/config.json --data-path d0 --sample-order megatron --seq-length 9 --train-iters 1";
        let lines = succeed(&mut folder.command(&format!("data show --json {job} --global-batch-size 200 --step 1"))).0;
        let samples = Vec::from_iter(lines.lines().map(|line| line.parse::<Value>().unwrap()));
        ["tokens", "targets"]
            .map(|key| Vec::from_iter(samples.iter().flat_map(|one| one[key].as_array().unwrap().clone())))
    };
    let [tokens, targets] = shown("<|end|>");
    assert!(tokens.contains(&256.into()) && targets.contains(&256.into()));
    let replaced = |values: Vec<Value>, by: Value| {
        Vec::from_iter(values.into_iter().map(|id| if id == 256 { by.clone() } else { id }))
    };
    assert_eq!(shown("a"), [replaced(tokens, 0.into()), replaced(targets, Value::Null)]);
}

#[test]
fn a_resume_refuses_other_documents_over_the_same_tokens() {
    let folder = folder_with_data();
    let train =
        format!("train {GPT} --data-path d1 --global-batch-size 5 --lr 1e-2 --save run --load run --train-iters 4");
    folder.run(&format!("{train} --exit-interval 2"));
    let mut lengths = document_lengths(1);
    lengths.reverse();
    folder.write("d1.idx", index_of(&lengths));
    assert!(folder.refusal(&train).contains("samples may come again"));
}

#[test]
fn rates_and_batch_sizes_equal_megatrons_also_after_a_resume() {
    let tiny = "train --model @llama/config.json --mock-data --seq-length 2 --metrics m.jsonl --save run";
    for (number, case) in recorded("schedules.jsonl").into_iter().enumerate() {
        let folder = Folder::new();
        let flags = case["flags"].as_str().unwrap();
        match number {
            // The decay of WSD is decided on later.
            2 => {
                let constant = flags.replace("WSD", "constant");
                folder.run(&format!("{tiny} {} --exit-interval 5", constant.split(" --lr-wsd").next().unwrap()));
                folder.run(
                    "train --load run --save run --metrics m.jsonl --lr-decay-style WSD --lr-wsd-decay-samples 18",
                );
            }
            1 => {
                folder.run(&format!("{tiny} {flags} --exit-interval 4"));
                folder.run("train --load run --save run --metrics m.jsonl");
            }
            _ => drop(folder.run(&format!("{tiny} {flags}"))),
        }
        for key in ["lr", "samples"] {
            let want: Vec<f64> = serde_json::from_value(case[key].clone()).unwrap();
            assert_close(&column(&folder.path("m.jsonl"), key), &want, 1e-12);
        }
    }

    let folder = Folder::new();
    folder.run(&format!("{tiny} --global-batch-size 6 --rampup-batch-size 2 2 9 --train-samples 24 --exit-interval 2"));
    folder.run("train --load run --save run --metrics m.jsonl");
    assert_eq!(column(&folder.path("m.jsonl"), "samples"), [2.0, 4.0, 6.0, 10.0, 16.0, 22.0, 24.0]);
}

#[test]
fn a_mixture_in_megatrons_flags_has_its_losses_defaults_and_decoupled_rate() {
    let folder = Folder::new();
    folder.run("train --model @mixtral --mock-data --seq-length 2 --train-iters 1 --lr 0 --save start");
    folder.write("model.toml", "num_layers = 2\nswiglu = true\nhidden_size = 99\n");
    let job = "train --hidden-size 48 --config model.toml --ffn-hidden-size 20 --num-attention-heads 3 --group-query-attention \
               --max-position-embeddings 128 --position-embedding-type rope --rotary-base 1000000 --window-size 11,0 \
               --normalization RMSNorm --disable-bias-linear --vocab-size 257 --no-pad-vocab-size --num-experts 4 \
               --moe-aux-loss-coeff 0.5 --moe-z-loss-coeff 0.2 --hidden-dropout 0 --attention-dropout 0 --seq-length 37 \
               --micro-batch-size 2 --global-batch-size 4 --train-iters 6 --lr 3e-3 --min-lr 2e-4 --decoupled-lr 9e-3 \
               --decoupled-min-lr 5e-3 --data-path @tokens.npy --no-shuffle --pretrained-checkpoint start --save run \
               --metrics m.jsonl";
    folder.run(&format!("{job} --exit-interval 2"));
    folder.run(&format!(
        "{job} --exit-interval 4 --nproc-per-node 2 --expert-model-parallel-size 2 --offload activations"
    ));
    folder.run(
        "train --load run --save run --metrics m.jsonl --nproc-per-node 3 --tensor-model-parallel-size 3 --recompute",
    );
    for key in ["loss", "grad_norm"] {
        let want = Vec::from_iter(recorded("mixture.jsonl").iter().map(|step| step[key].as_f64().unwrap()));
        assert_close(&column(&folder.path("m.jsonl"), key), &want, 1e-4);
    }
}
