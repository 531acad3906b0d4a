//! Keeping a static binary away from the host's name service modules.

/// A module such as `resolve` or `myhostname` is built for the host's C library. Loaded beside the one that is
/// linked in, it can crash the process. `files` and `dns` are built in.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
pub fn use_built_in_services() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        // SAFETY: both strings are terminated and static, and no other thread runs yet.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

#[cfg(not(all(target_env = "gnu", target_feature = "crt-static")))]
pub fn use_built_in_services() {}
