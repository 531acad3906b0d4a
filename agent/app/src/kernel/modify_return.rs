//! Running an LSM program where BPF LSM is off, as on stock Ubuntu.
//!
//! The same instructions work as an `fmod_ret` program on the hook's `security_*` function, which takes the
//! same arguments. aya cannot load that type, so the object is linked once more, against aya's maps.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::maps::Map;
use aya::{Btf, Ebpf};
use aya_obj::Object;
use aya_obj::btf::BtfKind;

use super::OBJECT;
use crate::host::bpf;

pub fn load(ebpf: &Ebpf, kernel_btf: &Btf, program: &str, hook: &str) -> Result<OwnedFd> {
    let mut object = Object::parse(OBJECT)?;
    let features = aya::features();
    let btf = object.fixup_and_sanitize_btf(features.btf().context("the kernel takes no BTF")?)?;
    let btf = bpf::load_btf(&btf.context("the programs have no BTF")?.to_bytes())?;

    let definitions = std::mem::take(&mut object.maps);
    let maps = definitions.iter().filter_map(|(name, definition)| match ebpf.map(name)? {
        Map::Array(map)
        | Map::HashMap(map)
        | Map::LruHashMap(map)
        | Map::PerCpuArray(map)
        | Map::RingBuf(map) => Some((name.as_str(), map.fd().as_fd().as_raw_fd(), definition)),
        _ => None,
    });
    let sections = object.functions.keys().map(|(section, _)| *section).collect();
    object.relocate_maps(maps, &sections)?;
    object.relocate_calls(&sections)?;
    object.sanitize_functions(features);

    let function =
        object.programs.get(program).and_then(|program| object.functions.get(&program.function_key()));
    let target = kernel_btf.id_by_type_name_kind(&format!("security_{hook}"), BtfKind::Func)?;
    Ok(bpf::load_modify_return(function.context("no such program")?, btf.as_fd(), target)?)
}
