//! The key of the `HOLDS` map, whose value is the end of the hold on `CLOCK_BOOTTIME`.
//!
//! A pod's cgroup is named `pod<uid>`, or `<parents>-pod<uid>.slice` with underscores for dashes. The key is
//! the end of the UID, which needs no loop to find.

pub const MAX_HOLDS: u32 = 1024;
/// The shortest UID that a kubelet makes, a static pod's, has this length.
pub const KEY_LEN: usize = 32;
pub const SLICE: [u8; 6] = *b".slice";

pub type Key = [u8; KEY_LEN];

/// Where the key begins in a cgroup name of this length.
#[inline(always)]
pub fn key_offset(length: u64, ending: [u8; SLICE.len()]) -> Option<u64> {
    let suffix = if ending == SLICE { SLICE.len() } else { 0 };
    length.checked_sub((KEY_LEN + suffix) as u64)
}

/// The keys for each cgroup driver. A UID that is too short, as only a manifest can set, is never held.
pub fn keys(uid: &str) -> Option<[Key; 2]> {
    let plain = *uid.as_bytes().last_chunk()?;
    Some([plain, plain.map(|byte| if byte == b'-' { b'_' } else { byte })])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(name: &str, uid: &str) -> bool {
        let offset = key_offset(name.len() as u64, *name.as_bytes().last_chunk().unwrap());
        offset.is_some_and(|at| {
            keys(uid).unwrap().iter().any(|key| name.as_bytes()[at as usize..].starts_with(key))
        })
    }

    #[test]
    fn a_pod_is_known_under_either_driver_and_any_parent() {
        for uid in ["139cdb46-f989-4f17-9561-ca10cfb509a6", "0123456789abcdef0123456789abcdef"] {
            assert!(matches(&format!("pod{uid}"), uid));
            assert!(matches(&format!("kubelet-kubepods-burstable-pod{}.slice", uid.replace('-', "_")), uid));
            assert!(!matches(&format!("pod{}", uid.replace('6', "7")), uid));
            assert!(!matches("kubepods.slice", uid));
        }
    }
}
