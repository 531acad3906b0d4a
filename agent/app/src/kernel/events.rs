//! Reading the ring buffer.

use std::collections::VecDeque;
use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd};

use allocguard_abi::cpulist::{MAX_MEMORY_NODES, Masks, Parser};
use allocguard_abi::event::{self, Event, TEXT_LEN, kind};
use allocguard_abi::mounts::PATH_BYTES;
use allocguard_abi::policy::split_device_key;
use allocguard_core::model::{
    Actor, CgroupId, CpuSet, DeviceKind, DeviceNumber, Outcome, Permissions, Resource, Time,
};
use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{MapData, RingBuf};
use bytemuck::Zeroable;

use crate::host::devices::program::{READ, WRITE};

/// So that a flood cannot keep the agent from its ledger and its timers. More than the ring holds.
const MAX_BATCH: usize = 2048;

pub struct KernelEvent {
    pub at: Time,
    pub cgroup: CgroupId,
    pub what: Happening,
    pub outcome: Outcome,
    /// Its `cgroup` is left for the caller to fill in from `actor_cgroup`.
    pub actor: Actor,
    pub actor_cgroup: CgroupId,
}

#[derive(Debug, PartialEq)]
pub enum Happening {
    Write {
        resource: Resource,
        text: String,
        value: Option<CpuSet>,
    },
    Created {
        parent: CgroupId,
        name: String,
    },
    Removed,
    Moved {
        pid: u32,
        origin: CgroupId,
        affinity: CpuSet,
    },
    Started,
    Opened(DeviceNumber),
    Denied(DeviceNumber, Permissions),
    /// With the device's name.
    Unbound(String),
    /// With the name of the pod's cgroup.
    Held(String),
    LedgerTouched,
    Socket(SocketHappening),
    BindFailed(FailedBind),
    /// With the file's name.
    ConfigWritten(String),
}

/// A `bind` that found no folder.
#[derive(Clone, Debug, PartialEq)]
pub struct FailedBind {
    /// As the process gave it.
    pub path: String,
    /// The fingerprints of what it had mounted.
    pub mounts: Vec<u32>,
    pub is_complete: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum SocketHappening {
    /// With the path as the process gave it.
    Bound(String),
    /// With inode numbers.
    Removed {
        folder: u64,
        file: u64,
    },
    NriSent {
        socket: u64,
        bytes: Vec<u8>,
    },
    NriBarred,
}

pub struct Events {
    ring: RingBuf<MapData>,
    cpu_count: u32,
    /// Read during a trial, and not yet handed over.
    backlog: VecDeque<KernelEvent>,
    /// As the kernel numbers this process, which a PID namespace hides.
    pub(super) own_pid: u32,
    pub(super) has_seen_unbind: bool,
    pub(super) map: MapData,
}

impl Events {
    pub(super) fn new(ebpf: &mut Ebpf, cpu_count: u32) -> Result<Self> {
        let Some(aya::maps::Map::RingBuf(map)) = ebpf.take_map("EVENTS") else {
            anyhow::bail!("no EVENTS map")
        };
        Self::from_map(map, cpu_count)
    }

    pub(super) fn from_map(map: MapData, cpu_count: u32) -> Result<Self> {
        let copy = MapData::from_fd(map.fd().as_fd().try_clone_to_owned()?)?;
        let ring = RingBuf::try_from(aya::maps::Map::RingBuf(copy)).context("cannot map the ring buffer")?;
        Ok(Self {
            ring,
            cpu_count,
            backlog: VecDeque::new(),
            own_pid: std::process::id(),
            has_seen_unbind: false,
            map,
        })
    }

    fn next(&mut self) -> Option<KernelEvent> {
        loop {
            let raw = self.ring.next()?;
            if let Some(event) =
                bytemuck::try_from_bytes(&raw).ok().and_then(|raw| decode(raw, self.cpu_count))
            {
                self.has_seen_unbind |= matches!(event.what, Happening::Unbound(_));
                return Some(event);
            }
        }
    }

    /// What others have done. This process knows its own doings already.
    pub fn drain(&mut self) -> Vec<KernelEvent> {
        let mut events = Vec::from(std::mem::take(&mut self.backlog));
        events.extend(std::iter::from_fn(|| self.next()).take(MAX_BATCH));
        events.retain(|event| event.actor.pid != self.own_pid);
        events
    }

    /// Takes out the events that are `wanted`, and keeps the others for [`Self::drain`].
    pub(super) fn pick(&mut self, wanted: impl Fn(&KernelEvent) -> bool) -> Vec<KernelEvent> {
        let (picked, others): (Vec<_>, Vec<_>) =
            std::iter::from_fn(|| self.next()).take(MAX_BATCH).partition(wanted);
        self.backlog.extend(others);
        picked
    }

    /// Drops the opens so far, which can only be of the trial's devices.
    pub(super) fn forget_opens(&mut self) {
        self.pick(|_| false);
        self.backlog.retain(|event| !matches!(event.what, Happening::Opened(_) | Happening::Denied(..)));
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn until_zero(bytes: &[u8]) -> &[u8] {
    CStr::from_bytes_until_nul(bytes).map_or(bytes, CStr::to_bytes)
}

fn lossy(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

fn text(bytes: &[u8]) -> String {
    lossy(until_zero(bytes).to_vec())
}

/// The kernel's own parser takes a few thousand instructions to set up, which the usual spelling can do without.
fn parse_list(bytes: &[u8], bits: u32) -> Option<CpuSet> {
    let plain = bytes.strip_suffix(b"\n").unwrap_or(bytes);
    let is_plain = plain.iter().all(|byte| byte.is_ascii_digit() || b",-".contains(byte));
    let set = str::from_utf8(plain).ok().filter(|_| is_plain).and_then(|text| text.parse::<CpuSet>().ok());
    set.filter(|set| set.last() < Some(bits)).or_else(|| parse_any_list(bytes, bits))
}

#[inline(never)]
fn parse_any_list(bytes: &[u8], bits: u32) -> Option<CpuSet> {
    Parser::run(bytes, bits, &Masks::zeroed()).map(|parser| CpuSet::from_words(parser.words))
}

fn decode(raw: &Event, cpu_count: u32) -> Option<KernelEvent> {
    let write = |resource, bits| {
        let bytes = until_zero(&raw.text);
        Happening::Write {
            resource,
            text: lossy(bytes.trim_ascii().to_vec()),
            value: parse_list(bytes, bits).filter(|_| bytes.len() < TEXT_LEN - 1),
        }
    };
    let (is_block, major, minor) = split_device_key(raw.detail);
    let device =
        DeviceNumber { kind: if is_block { DeviceKind::Block } else { DeviceKind::Char }, major, minor };
    let what = match raw.kind {
        kind::CPUS_WRITE => write(Resource::Cpus, cpu_count),
        kind::MEMS_WRITE => write(Resource::Mems, MAX_MEMORY_NODES),
        kind::CGROUP_CREATED => Happening::Created { parent: CgroupId(raw.detail), name: text(&raw.text) },
        kind::CGROUP_REMOVED => Happening::Removed,
        kind::TASK_MOVED => {
            let words = raw
                .text
                .as_chunks()
                .0
                .iter()
                .take(cpu_count.div_ceil(64) as usize)
                .copied()
                .map(u64::from_ne_bytes);
            Happening::Moved {
                pid: raw.detail as u32,
                origin: CgroupId(raw.origin),
                affinity: CpuSet::from_words(words),
            }
        }
        kind::CGROUP_STARTED => Happening::Started,
        kind::DEVICE_OPEN => Happening::Opened(device),
        kind::DEVICE_DENIED => {
            let has = |bit| raw.origin & u64::from(bit) != 0;
            Happening::Denied(device, Permissions { read: has(READ), write: has(WRITE) })
        }
        kind::DEVICE_UNBOUND => Happening::Unbound(text(&raw.text)),
        kind::START_HELD => Happening::Held(text(&raw.text)),
        kind::CONFIG_WRITTEN => Happening::ConfigWritten(text(&raw.text)),
        kind::LEDGER_TOUCHED => Happening::LedgerTouched,
        kind::SOCKET_BOUND => Happening::Socket(SocketHappening::Bound(text(&raw.text))),
        kind::SOCKET_REMOVED => {
            Happening::Socket(SocketHappening::Removed { folder: raw.origin, file: raw.detail })
        }
        kind::NRI_SENT => {
            let bytes = raw.text.get(..raw.origin as usize)?.to_vec();
            Happening::Socket(SocketHappening::NriSent { socket: raw.detail, bytes })
        }
        kind::NRI_BARRED => Happening::Socket(SocketHappening::NriBarred),
        kind::BIND_FAILED => {
            let (path, prints) = raw.text.split_at(PATH_BYTES);
            let prints = prints.as_chunks().0.iter().take(raw.detail as usize).copied();
            let (mounts, is_complete) = (prints.map(u32::from_ne_bytes).collect(), raw.origin == 1);
            Happening::BindFailed(FailedBind { path: text(path), mounts, is_complete })
        }
        _ => return None,
    };
    let outcome = match (raw.refused, raw.errno) {
        (0, 0) => Outcome::Done,
        (0, errno) => Outcome::Failed(errno.into()),
        _ => Outcome::Refused,
    };
    let (at, cgroup, actor_cgroup) =
        (Time::from_nanos(raw.time_ns), CgroupId(raw.cgroup), CgroupId(raw.actor.cgroup));
    Some(KernelEvent { at, cgroup, what, outcome, actor: actor(&raw.actor), actor_cgroup })
}

fn actor(raw: &event::Actor) -> Actor {
    let names = raw.path.get(..raw.path_len as usize).unwrap_or_default();
    // The root of a file system that is mounted nowhere is itself named "/".
    let components = names.rsplit(|byte| *byte == 0).filter(|name| !name.is_empty() && *name != b"/");
    let mut path = Vec::with_capacity(names.len());
    for name in components {
        path.push(b'/');
        path.extend_from_slice(name);
    }
    let path = lossy(path);
    Actor {
        pid: raw.pid,
        name: text(&raw.name),
        executable: if raw.path_complete == 1 || path.is_empty() { path } else { format!("...{path}") },
        parent: text(&raw.parent_name),
        parent_pid: raw.parent_pid,
        cgroup: String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_the_short_way_to_a_list() {
        crate::fuzz::bytes(&[b"0-3,8,10-63\n", b"1,,02"], |bytes| {
            assert_eq!(parse_list(bytes, 64), parse_any_list(bytes, 64));
            parse_list(bytes, 64).is_some()
        });
    }

    #[test]
    fn fuzz_kernel_events() {
        let samples: Vec<_> =
            (kind::CPUS_WRITE..=kind::CONFIG_WRITTEN).map(|kind| Event { kind, ..Event::zeroed() }).collect();
        crate::fuzz::bytes(&samples.iter().map(bytemuck::bytes_of).collect::<Vec<_>>(), |bytes| {
            let mut event = Event::zeroed();
            bytemuck::bytes_of_mut(&mut event).iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
            decode(&event, 64).is_some()
        });
    }
}
