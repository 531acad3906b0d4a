//! The programs that write on an orchestrator's behalf.

/// The kernel's short names, or their beginnings.
const NAMES: [&[u8]; 12] = [
    b"runc",
    b"crun",
    b"containe",
    b"crio",
    b"conmon",
    b"docker",
    b"kubel",
    b"k3s",
    b"rke2",
    b"koord",
    b"systemd",
    b"nomad",
];

/// For each name, the bytes that count and their values.
const PATTERNS: [(u64, u64); NAMES.len()] = {
    let (mut patterns, mut index) = ([(0, 0); NAMES.len()], 0);
    while index < NAMES.len() {
        let mut at = 0;
        while at < NAMES[index].len() {
            patterns[index].0 |= 0xff << (8 * at);
            patterns[index].1 |= (NAMES[index][at] as u64) << (8 * at);
            at += 1;
        }
        index += 1;
    }
    patterns
};

/// `name` is the first eight bytes of a task's name, the first one lowest. A wrong yes only leaves a bad
/// value to the repair.
#[inline(always)]
pub fn is_orchestrator(name: u64) -> bool {
    PATTERNS.iter().any(|(mask, value)| name & mask == *value)
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_are_matched_by_their_beginnings() {
        let names = [b"runc:[2:", b"koordlet", b"kubelet\0", b"run\0\0\0\0\0", b"kubectl\0"];
        let verdicts = names.map(|name| super::is_orchestrator(u64::from_le_bytes(*name)));
        assert_eq!(verdicts, [true, true, true, false, false]);
    }
}
