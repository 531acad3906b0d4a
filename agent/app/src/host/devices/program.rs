//! The device filters of cgroup v2, which are small eBPF programs: running one here, and extending one.
//!
//! Asking the kernel would take a process inside the workload, on its exclusive CPUs. Runtimes and systemd
//! only compare the request with constants, and a program that does more gets no verdict.

use allocguard_core::model::{DeviceKind, DeviceNumber, Permissions};

/// The kernel's access bits.
pub const READ: u32 = 2;
pub const WRITE: u32 = 4;

/// Stands for the pointer to the request.
const REQUEST: u64 = 1 << 60;

const LOAD_WORD: u8 = 0x61;
const MOVE: u8 = 0xb7;
const AND: u8 = 0x57;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

#[derive(Clone, Copy)]
struct Instruction {
    code: u8,
    target: u8,
    source: u8,
    offset: i16,
    constant: i32,
}

impl Instruction {
    fn decode(word: u64) -> Self {
        let (code, registers) = (word as u8, (word >> 8) as u8);
        Self {
            code,
            target: registers & 15,
            source: registers >> 4,
            offset: (word >> 16) as i16,
            constant: (word >> 32) as i32,
        }
    }

    fn is_jump(self) -> bool {
        matches!(self.code & 7, 5 | 6)
    }
}

fn encode(code: u8, target: u8, source: u8, offset: u16, constant: u32) -> u64 {
    u64::from(code)
        | u64::from(target | source << 4) << 8
        | u64::from(offset) << 16
        | u64::from(constant) << 32
}

/// The first word of a request.
fn access_type(kind: DeviceKind, wanted: Permissions) -> u32 {
    let access = if wanted.read { READ } else { 0 } | if wanted.write { WRITE } else { 0 };
    access << 16 | if kind == DeviceKind::Block { 1 } else { 2 }
}

pub struct Program(pub Vec<u64>);

impl Program {
    pub fn allows(&self, device: DeviceNumber, wanted: Permissions) -> Option<bool> {
        let request = [access_type(device.kind, wanted), device.major, device.minor];
        let (mut registers, mut next) = ([0; 16], 0);
        registers[1] = REQUEST;
        loop {
            let instruction = Instruction::decode(*self.0.get(next)?);
            let Instruction { code, target, source, offset, constant } = instruction;
            let (target, source) = (usize::from(target), registers[usize::from(source)]);
            let width = if matches!(code & 7, 4 | 6) { u32::MAX.into() } else { u64::MAX };
            let (left, right) =
                (registers[target] & width, if code & 8 == 0 { constant as u64 } else { source } & width);
            next += 1;
            if code == EXIT {
                return Some(registers[0] & 1 == 1);
            } else if instruction.is_jump() {
                // Only forwards, so the run ends.
                next += if compare(code, left, right)? { usize::try_from(offset).ok()? } else { 0 };
            } else if matches!(code & 7, 4 | 7) && offset == 0 {
                registers[target] = calculate(code, left, right)? & width;
            } else {
                let at = usize::try_from(offset).ok().filter(|_| source == REQUEST)?;
                let mask = [(LOAD_WORD, u32::MAX), (0x69, 0xffff), (0x71, 0xff)]
                    .iter()
                    .find(|(load, _)| *load == code)?
                    .1;
                registers[target] = (request.get(at / 4)? >> (at % 4 * 8) & mask).into();
            }
        }
    }

    /// Every number that it compares with, and so every major and minor that it names.
    pub fn constants(&self) -> impl Iterator<Item = u32> {
        let jumps = self.0.iter().map(|word| Instruction::decode(*word)).filter(|one| one.is_jump());
        jumps.filter_map(|jump| jump.constant.try_into().ok())
    }

    /// The same program, but that it first allows this.
    pub fn allowing(&self, device: DeviceNumber, granted: Permissions) -> Self {
        let kind = access_type(device.kind, Permissions { read: false, write: false });
        let first = [
            encode(LOAD_WORD, 2, 1, 0, 0),
            encode(AND, 2, 0, 0, !(access_type(device.kind, granted) & !kind)),
            encode(JUMP_UNLESS_EQUAL, 2, 0, 6, kind),
            encode(LOAD_WORD, 2, 1, 4, 0),
            encode(JUMP_UNLESS_EQUAL, 2, 0, 4, device.major),
            encode(LOAD_WORD, 2, 1, 8, 0),
            encode(JUMP_UNLESS_EQUAL, 2, 0, 2, device.minor),
            encode(MOVE, 0, 0, 0, 1),
            encode(EXIT, 0, 0, 0, 0),
        ];
        Self([&first[..], &self.0].concat())
    }
}

fn compare(code: u8, left: u64, right: u64) -> Option<bool> {
    Some(match code >> 4 {
        0x0 if code & 7 == 5 => true,
        0x1 => left == right,
        0x2 => left > right,
        0x3 => left >= right,
        0x4 => left & right != 0,
        0x5 => left != right,
        0xa => left < right,
        0xb => left <= right,
        _ => return None,
    })
}

fn calculate(code: u8, left: u64, right: u64) -> Option<u64> {
    match code >> 4 {
        0x4 => Some(left | right),
        0x5 => Some(left & right),
        0x6 => left.checked_shl(right.try_into().ok()?),
        0x7 => left.checked_shr(right.try_into().ok()?),
        0xa => Some(left ^ right),
        0xb => Some(right),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: DeviceNumber = DeviceNumber { kind: DeviceKind::Char, major: 195, minor: 1 };

    #[test]
    fn an_extended_program_allows_just_what_was_added() {
        let deny_all = Program(vec![encode(MOVE, 0, 0, 0, 0), encode(EXIT, 0, 0, 0, 0)]);
        let (read, both) = (Permissions::parse("r"), Permissions::parse("rw"));
        let program = deny_all.allowing(GPU, read);
        assert_eq!([deny_all.allows(GPU, read), program.allows(GPU, read)], [Some(false), Some(true)]);
        assert_eq!(program.allows(GPU, both), Some(false));
        for other in [
            DeviceNumber { minor: 0, ..GPU },
            DeviceNumber { major: 1, ..GPU },
            DeviceNumber { kind: DeviceKind::Block, ..GPU },
        ] {
            assert_eq!(program.allows(other, read), Some(false));
        }
    }

    #[test]
    fn a_call_a_loop_or_a_hidden_program_gets_no_verdict() {
        let ending = encode(EXIT, 0, 0, 0, 0);
        for words in [
            vec![encode(0x85, 0, 0, 0, 1), ending],
            vec![encode(0x05, 0, 0, u16::MAX, 0), ending],
            vec![0, 0],
            vec![],
        ] {
            assert_eq!(Program(words).allows(GPU, Permissions::default()), None);
        }
    }

    #[test]
    fn fuzz_device_programs() {
        let sample = Program(vec![encode(EXIT, 0, 0, 0, 0)]).allowing(GPU, Permissions::default());
        crate::fuzz::bytes(&[bytemuck::cast_slice(&sample.0)], |bytes| {
            let program = Program(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect());
            program.allows(GPU, Permissions::default()) == Some(true)
        });
    }
}
