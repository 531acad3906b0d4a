//! The allocator. Judging and recording make many small allocations, which cost a third of glibc's here.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The allocator keeps what was freed, such as all that reading the kernel's types took.
pub fn return_free() {
    mimalloc::collect(true);
}
