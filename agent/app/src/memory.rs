//! The allocator. Judging and recording make many small allocations, for which mimalloc takes fewer instructions than glibc.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The allocator keeps what was freed, such as all that reading the kernel's types took.
pub fn return_free() {
    mimalloc::collect(true);
}
