#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| consul_shim::fuzz::relayed_requests(input));
