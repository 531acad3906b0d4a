//! Struct members in the kernel's BTF.
//!
//! aya keeps members private, and btf-rs decodes every one of some 150,000 types, which doubles the
//! agent's start-up time. This only notes where each type begins.

use std::collections::HashMap;
use std::ffi::CStr;

const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const CONSTANT: u32 = 10;
const FUNCTION: u32 = 12;
/// A type's record begins with its name, its kind and count, and its size. A member's is name, type, offset.
const RECORD: usize = 12;
/// Damaged data could have a struct contain itself.
const MAX_NESTING: u32 = 8;

pub struct Types<'a> {
    /// These four bytes also hold the version and the flags.
    magic: u32,
    types: &'a [u8],
    strings: &'a [u8],
    /// Where each type begins. Type ids start at one, so a type's place here is its id less one.
    positions: Vec<usize>,
    structs: HashMap<&'a [u8], usize>,
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

impl<'a> Types<'a> {
    pub fn parse(btf: &'a [u8]) -> Option<Self> {
        let body = btf.get(word(btf, 4)? as usize..)?;
        let section = |at| body.get(word(btf, at)? as usize..)?.get(..word(btf, at + 4)? as usize);
        let mut all = Self {
            magic: word(btf, 0)?,
            types: section(8)?,
            strings: section(16)?,
            positions: Vec::new(),
            structs: HashMap::new(),
        };
        let mut at = 0;
        while at < all.types.len() {
            let (kind, count) = all.kind_and_count(at)?;
            all.positions.push(at);
            if kind == STRUCT {
                // A driver may have a small private struct of the same name.
                let name = all.name(at)?;
                if all
                    .structs
                    .get(name)
                    .and_then(|known| all.kind_and_count(*known))
                    .is_none_or(|(_, known)| known < count)
                {
                    all.structs.insert(name, at);
                }
            }
            at += RECORD
                + match kind {
                    1 | 14 | 17 => 4,
                    3 => 12,
                    STRUCT | UNION | 15 | 19 => 12 * count,
                    6 | 13 => 8 * count,
                    2 | 7..=12 | 16 | 18 => 0,
                    _ => return None,
                };
        }
        Some(all)
    }

    fn kind_and_count(&self, at: usize) -> Option<(u32, usize)> {
        word(self.types, at + 4).map(|info| (info >> 24 & 0x1f, info as usize & 0xffff))
    }

    fn name(&self, at: usize) -> Option<&'a [u8]> {
        Some(CStr::from_bytes_until_nul(self.strings.get(word(self.types, at)? as usize..)?).ok()?.to_bytes())
    }

    pub fn size(&self, structure: &str) -> Option<u32> {
        word(self.types, self.structs.get(structure.as_bytes())? + 8)
    }

    /// In bytes. Members of anonymous structs and unions count as the outer struct's own.
    pub fn offset(&self, structure: &str, member: &str) -> Option<u32> {
        self.find(*self.structs.get(structure.as_bytes())?, member.as_bytes(), MAX_NESTING)
    }

    fn find(&self, at: usize, wanted: &[u8], depth: u32) -> Option<u32> {
        let (_, count) = self.kind_and_count(at).filter(|(kind, _)| matches!(*kind, STRUCT | UNION))?;
        (1..=count).map(|index| at + RECORD * index).find_map(|member| {
            let within = match self.name(member)? {
                name if name == wanted => 0,
                b"" => self.find(
                    *self.positions.get((word(self.types, member + 4)? as usize).checked_sub(1)?)?,
                    wanted,
                    depth.checked_sub(1)?,
                )?,
                _ => return None,
            };
            // The top byte can hold a bit field's width.
            Some((word(self.types, member + 8)? & 0xff_ffff) / 8 + within)
        })
    }

    fn functions(&self) -> impl Iterator<Item = usize> {
        self.positions
            .iter()
            .copied()
            .filter(|at| self.kind_and_count(*at).is_some_and(|(kind, _)| kind == FUNCTION))
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.functions().any(|at| self.name(at) == Some(name.as_bytes()))
    }

    /// BTF with nothing but these functions and tracepoints, under the same ids. That is all that aya needs of it, and to find one
    /// function it decodes the name of each.
    pub fn with_only(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<u8> {
        let (mut records, mut strings) = (Vec::new(), vec![0]);
        for (index, at) in self.positions.iter().copied().enumerate() {
            if let Some((kind @ (FUNCTION | TYPEDEF), _)) = self.kind_and_count(at)
                && let Some(name) = self.name(at).filter(|name| is_wanted(name))
            {
                records.resize(index, [0, CONSTANT << 24, 0]);
                records.push([strings.len() as u32, kind << 24, 0]);
                strings.extend(name.iter().chain([&0]));
            }
        }
        let length = (records.len() * RECORD) as u32;
        let header = [self.magic, 24, 0, length, length, strings.len() as u32];
        [bytemuck::cast_slice(&header), bytemuck::cast_slice(&records), &strings[..]].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_btf() {
        let header = [0x1_eb9f, 24, 0, 60, 60, 5];
        let (outer, inner) = ([1, STRUCT << 24 | 1, 8, 0, 2, 32], [0, UNION << 24 | 1, 4, 3, 0, 0]);
        let words = [&header[..], &outer, &inner, &[3, FUNCTION << 24, 0]].concat();
        crate::fuzz::bytes(&[&[bytemuck::cast_slice(&words), &b"\0s\0m\0"[..]].concat()], |bytes| {
            Types::parse(bytes)
                .is_some_and(|types| types.offset("s", "m") == Some(4) && types.has_function("m"))
        });
    }
}
