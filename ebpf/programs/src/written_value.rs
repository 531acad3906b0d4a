//! The value of a `write` that is under way, parsed before the kernel has copied it.
//!
//! The permission hook is not given the value, so it comes from the system call's registers.
//! `splice` and io_uring keep it elsewhere; those writes are judged after the fact.

use allocguard_abi::cpulist::{MAX_STEPS, MAX_TEXT, Masks, Parser, Summary};
use allocguard_abi::event::TEXT_LEN;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_user, generated};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};

use crate::kernel::{Address, current_task, file_of, layout};

const STEPS_PER_BATCH: u32 = 128;

/// Keyed by thread. A per-CPU buffer would not do, as the program can be preempted.
#[map]
static PARSERS: HashMap<u64, Parser> = HashMap::with_max_entries(32, 0);

/// Never written. A parser is too large for the stack, so new ones are copied from here.
#[map]
static BLANK_PARSER: Array<Parser> = Array::with_max_entries(1, 0);

#[map]
static MASKS: Array<Masks> = Array::with_max_entries(3, 0);

/// The user-space buffer of the current task's write.
#[derive(Clone, Copy)]
pub struct Buffer {
    address: u64,
    pub length: u64,
}

impl Buffer {
    #[inline(always)]
    pub fn being_written_to(file: Address) -> Option<Self> {
        let task = current_task();
        let registers = if layout!(registers_in_stack) == 0 {
            // SAFETY: the second helper is given what the first returns, as its contract asks.
            Address(unsafe { generated::bpf_task_pt_regs(generated::bpf_get_current_task_btf()) } as u64)
        } else {
            task.follow(layout!(task_stack)).at(layout!(registers_in_stack))
        };
        // io_uring can finish a write on the way out of an unrelated call, whose registers these then are.
        if file_of(registers.u32(layout!(registers_arguments[0]))) != file {
            return None;
        }
        let call = registers.u32(layout!(registers_syscall));
        let address = registers.u64(layout!(registers_arguments[1]));
        let count = registers.u64(layout!(registers_arguments[2]));
        if call == layout!(buffer_syscalls[0]) || call == layout!(buffer_syscalls[1]) {
            return Some(Self { address, length: count });
        }
        let is_vector = call == layout!(vector_syscalls[0])
            || call == layout!(vector_syscalls[1])
            || call == layout!(vector_syscalls[2]);
        if !is_vector || count != 1 {
            return None;
        }
        // SAFETY: the helper checks the address, and any bits are valid integers.
        let [address, length] = unsafe { bpf_probe_read_user(address as *const [u64; 2]) }.ok()?;
        Some(Self { address, length })
    }

    /// Copies as much as fits in `N - 1` bytes, and ends it with a zero. `N` is a power of two.
    #[inline(always)]
    fn copy<const N: usize>(self, into: &mut [u8; N]) -> bool {
        // Hidden from the compiler, which would drop the mask that the verifier needs to see.
        let length = crate::kernel::unfolded(&(self.length.min(N as u64 - 1) as u32)) as usize % N;
        into[length] = 0;
        // SAFETY: the helper checks the source, and `length` is within `into`.
        unsafe {
            generated::bpf_probe_read_user(into.as_mut_ptr().cast(), length as u32, self.address as _) == 0
        }
    }

    #[inline(always)]
    pub fn copy_start(self, into: &mut [u8; TEXT_LEN]) {
        self.copy(into);
    }

    /// The set that this buffer spells, out of `bits` possible members.
    #[inline(always)]
    pub fn parse(self, bits: u32, masks: u32) -> Option<Summary> {
        // A write of no bytes never reaches the cpuset.
        if self.length == 0 || self.length >= MAX_TEXT as u64 {
            return None;
        }
        let thread = bpf_get_current_pid_tgid();
        PARSERS.insert(thread, BLANK_PARSER.get(0)?, 0).ok()?;
        let summary = self.run_parser(thread, bits, masks);
        let _ = PARSERS.remove(thread);
        summary
    }

    #[inline(always)]
    fn run_parser(self, thread: u64, bits: u32, masks: u32) -> Option<Summary> {
        let fresh = parser(thread)?;
        fresh.bits = bits.into();
        fresh.masks = masks.into();
        fresh.length = self.length;
        if !self.copy(&mut fresh.text) {
            return None;
        }
        let _ = (0..MAX_STEPS / STEPS_PER_BATCH).find(|_| parse_batch(thread) == 0);
        parser(thread)?.summary()
    }
}

#[inline(always)]
fn parser(thread: u64) -> Option<&'static mut Parser> {
    // SAFETY: only this thread uses its own key, and no caller keeps two of these references in use.
    PARSERS.get_ptr_mut(thread).map(|parser| unsafe { &mut *parser })
}

// Exported functions are verified once each, not once per call. That is what makes the loops affordable.

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn parse_batch(thread: u64) -> u64 {
    (0..STEPS_PER_BATCH).all(|_| parse_step(thread) != 0).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn parse_step(thread: u64) -> u64 {
    let step = |parser: &mut Parser| Some(parser.step(MASKS.get(parser.masks as u32)?));
    parser(thread).and_then(step).unwrap_or(false).into()
}
