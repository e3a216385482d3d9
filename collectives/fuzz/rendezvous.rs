#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| flatshard_collectives::fuzz_rendezvous(bytes));
