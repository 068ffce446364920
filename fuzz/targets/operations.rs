//! [`rds_fuzz::operations`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| drop(rds_fuzz::operations(data)));
