#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| flatshard_collectives::fuzz_environment(text));
