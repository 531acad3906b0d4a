//! NVIDIA's GPUs, as their driver describes them under `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::host::files::names_in;

const DRIVER: &str = "/proc/driver/nvidia";
/// The second is where the GPU operator's driver container keeps its nodes.
const NODE_FOLDERS: [&str; 2] = ["/dev", "/run/nvidia/driver/dev"];

#[derive(Clone)]
pub struct Gpu {
    pub address: String,
    pub minor: u32,
    /// `None` until the driver has initialised the GPU.
    pub uuid: Option<String>,
}

#[derive(Default)]
pub struct Gpus {
    /// By PCI address, with the inode and time of its file. Reading that takes a lock in the driver.
    present: BTreeMap<String, ((u64, i64, i64), Gpu)>,
    /// Where each GPU was last seen, by its UUID.
    seen: BTreeMap<String, Gpu>,
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim()))
}

impl Gpus {
    pub fn refresh(&mut self) {
        let mut before = std::mem::take(&mut self.present);
        for address in names_in(format!("{DRIVER}/gpus")) {
            let file = format!("{DRIVER}/gpus/{address}/information");
            let Ok(stamp) = fs::metadata(&file).map(|file| (file.ino(), file.ctime(), file.ctime_nsec()))
            else {
                continue;
            };
            let known = before.remove(&address).filter(|(known, gpu)| *known == stamp && gpu.uuid.is_some());
            let gpu = known.map(|(_, gpu)| gpu).or_else(|| {
                let text = fs::read_to_string(&file).ok()?;
                let uuid = field(&text, "GPU UUID").filter(|uuid| !uuid.contains('?')).map(str::to_owned);
                Some(Gpu {
                    address: address.clone(),
                    minor: field(&text, "Device Minor")?.parse().ok()?,
                    uuid,
                })
            });
            self.seen.extend(gpu.clone().and_then(|gpu| Some((gpu.uuid.clone()?, gpu))));
            self.present.extend(gpu.map(|gpu| (address, (stamp, gpu))));
        }
    }

    /// In the order of their addresses, which is that of NVML's indexes.
    pub fn all(&self) -> impl Iterator<Item = &Gpu> {
        self.present.values().map(|(_, gpu)| gpu)
    }

    pub fn with_uuid(&self, uuid: &str) -> Option<&Gpu> {
        self.all().find(|gpu| gpu.uuid.as_deref() == Some(uuid))
    }

    pub fn last_seen(&self, uuid: &str) -> Option<&Gpu> {
        self.seen.get(uuid)
    }

    /// Whether a UUID that no GPU has is proof of a missing one.
    pub fn is_complete(&self) -> bool {
        Path::new(DRIVER).exists() && self.all().all(|gpu| gpu.uuid.is_some())
    }
}

pub fn is_installed() -> bool {
    Path::new(DRIVER).exists() || Path::new(&host_path("nvidiactl")).exists()
}

/// Whether this is the UUID of a whole GPU, and not an id that a plugin has made from one.
pub fn is_uuid(text: &str) -> bool {
    text.strip_prefix("GPU-").is_some_and(|rest| rest.len() == 36)
}

pub fn host_path(name: &str) -> String {
    let paths = NODE_FOLDERS.map(|folder| format!("{folder}/{name}"));
    paths.into_iter().find(|path| Path::new(path).exists()).unwrap_or_else(|| format!("/dev/{name}"))
}

/// The names under `/dev` of the capabilities for a MIG device's GPU instance and compute instance.
pub fn capabilities(gpu: &Gpu, gpu_instance: u32, compute_instance: u32) -> Option<[String; 2]> {
    let name = |folder: String| {
        let text =
            fs::read_to_string(format!("{DRIVER}/capabilities/gpu{}/mig/{folder}/access", gpu.minor)).ok()?;
        Some(format!("nvidia-caps/nvidia-cap{}", field(&text, "DeviceFileMinor")?.parse::<u32>().ok()?))
    };
    Some([name(format!("gi{gpu_instance}"))?, name(format!("gi{gpu_instance}/ci{compute_instance}"))?])
}
