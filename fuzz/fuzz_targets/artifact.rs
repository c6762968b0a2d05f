#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    tenure_fuzz::read::artifact(bytes);
});

libfuzzer_sys::fuzz_mutator!(|bytes: &mut [u8], size: usize, most: usize, seed: u32| {
    tenure_fuzz::mutate::in_place(tenure_fuzz::mutate::artifact, bytes, size, most, seed)
});
