//! Handing a parser's test to libFuzzer.

use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::{env, fs, ptr, slice};

use libfuzzer_sys as _;

/// libFuzzer's callback takes no context.
static TEST: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        callback: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

/// A panic here aborts, upon which libFuzzer saves the input.
extern "C" fn try_input<Test: Fn(&[u8]) -> bool>(bytes: *const u8, length: usize) -> c_int {
    // SAFETY: `run` has stored a `Test` that outlives the driver, and libFuzzer passes a buffer of that length.
    unsafe { (*TEST.load(Ordering::Relaxed).cast::<Test>())(slice::from_raw_parts(bytes, length)) };
    0
}

/// Ends the process when the time is up.
pub fn run<Test: Fn(&[u8]) -> bool>(samples: &[&[u8]], test: &Test) {
    let (Ok(corpus), Ok(seconds)) = (env::var("FUZZ_CORPUS"), env::var("FUZZ_SECONDS")) else { return };
    fs::create_dir_all(&corpus).unwrap();
    for (number, sample) in samples.iter().enumerate() {
        fs::write(format!("{corpus}/sample-{number}"), sample).unwrap();
    }
    let (time, failures) = (format!("-max_total_time={seconds}"), format!("-artifact_prefix={corpus}-"));
    let words = ["fuzz", &time, &failures, "-timeout=10", "-rss_limit_mb=1024", "-verbosity=1", &corpus]
        .map(|word| CString::new(word).unwrap());
    let pointers = words.each_ref().map(|word| word.as_ptr());
    TEST.store(ptr::from_ref(test).cast_mut().cast(), Ordering::Relaxed);
    // SAFETY: the count is that of the arguments, which end in zero bytes and outlive the call.
    unsafe { LLVMFuzzerRunDriver(&mut (pointers.len() as c_int), &mut pointers.as_ptr(), try_input::<Test>) };
}
