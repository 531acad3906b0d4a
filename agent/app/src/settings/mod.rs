//! Settings. A flag wins over its `ALLOCGUARD_*` variable, and that over the configuration file.

mod infrastructure;
mod loading;
mod mistakes;
mod otel_variables;
mod sink;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use allocguard_core::engine;
use allocguard_core::model::{CpuSet, Mode, Modes, Override, Quantity, Rule, WorkloadName};
use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;
use serde::{Deserialize, Deserializer};

pub use self::loading::StateDir;
pub use self::mistakes::Mistakes;
pub use self::sink::{Facility, Sink, SinkKind, SyslogAddress};
use crate::audit::journal::Limits;
use crate::authorities::cdi;
use crate::text;

const DEFAULT_STATE_DIR: &str = "/var/lib/allocguard";
const DEFAULT_LISTEN: ([u8; 4], u16) = ([127, 0, 0, 1], 9478);

/// Each of these is a flag, a variable and a key of the configuration file.
#[derive(Clone, Debug, Default, clap::Args, Deserialize, merge::Merge)]
#[serde(default, deny_unknown_fields)]
#[merge(strategy = merge::option::overwrite_none)]
pub struct Settings {
    /// Configuration file, TOML or YAML [default: /etc/allocguard/config.toml, if it exists]
    #[arg(long, env = "ALLOCGUARD_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,

    /// audit, repair or enforce [default: audit]
    #[arg(long, env = "ALLOCGUARD_MODE", value_parser = text::parse_name::<Mode>)]
    mode: Option<Mode>,

    /// Address for /readyz, /healthz and /metrics [default: 127.0.0.1:9478]
    #[arg(long, env = "ALLOCGUARD_LISTEN", value_name = "ADDRESS")]
    listen: Option<SocketAddr>,

    /// Take allocations from this TOML or YAML file, and not from an orchestrator
    #[arg(long, env = "ALLOCGUARD_LEDGER", value_name = "FILE")]
    pub ledger: Option<PathBuf>,

    /// The kubelet's root directory [default: found from the running kubelet]
    #[arg(long, env = "ALLOCGUARD_KUBELET_ROOT", value_name = "DIR")]
    #[serde(alias = "kubelet-root")]
    pub kubelet_root: Option<PathBuf>,

    /// The kubelet's configuration file, for when no kubelet has been seen [default: by kubelet.service]
    #[arg(long, env = "ALLOCGUARD_KUBELET_CONFIG", value_name = "FILE")]
    #[serde(alias = "kubelet-config")]
    pub kubelet_config: Option<PathBuf>,

    /// Where the device checkpoint is [default: /var/lib/kubelet/device-plugins]
    #[arg(long, env = "ALLOCGUARD_DEVICE_PLUGIN_DIR", value_name = "DIR")]
    #[serde(alias = "device-plugin-dir")]
    pub device_plugin_dir: Option<PathBuf>,

    /// The node's name in records [default: the host name]
    #[arg(long, env = "ALLOCGUARD_NODE_NAME", value_name = "NAME")]
    #[serde(alias = "node-name")]
    node_name: Option<String>,

    /// How long refusals go on without word from the agent [default: 1h]
    #[arg(long, env = "ALLOCGUARD_LEASE", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(deserialize_with = "duration")]
    lease: Option<Duration>,

    /// In repair and enforce, move shared workloads off new exclusive CPUs at once [default: true]
    #[arg(long, env = "ALLOCGUARD_NARROW_EARLY", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "narrow-early")]
    narrow_early: Option<bool>,

    /// CPUs that are shared on purpose, and never part of a finding
    #[arg(long, env = "ALLOCGUARD_SHARED_CPUS", value_name = "CPUS")]
    #[serde(alias = "shared-cpus")]
    shared_cpus: Option<CpuSet>,

    /// Stop acting on a ledger that disagrees with more workloads than this at once [default: 8]
    #[arg(long, env = "ALLOCGUARD_ACTION_LIMIT", value_name = "COUNT")]
    #[serde(alias = "action-limit")]
    action_limit: Option<usize>,

    /// How long one intruder may keep an owner of exclusive CPUs waiting, in any ten seconds [default: 500ms]
    #[arg(long, env = "ALLOCGUARD_INTRUSION_THRESHOLD", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(alias = "intrusion-threshold", deserialize_with = "duration")]
    intrusion_threshold: Option<Duration>,

    /// Hook context switches, to name even the briefest intruder on an exclusive CPU [default: false]
    #[arg(long, env = "ALLOCGUARD_TRACE_INTRUDERS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "trace-intruders")]
    trace_intruders: Option<bool>,

    /// In repair and enforce, keep host processes and movable interrupts off exclusive CPUs [default: false]
    #[arg(long, env = "ALLOCGUARD_FENCE", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    fence: Option<bool>,

    /// Pods, jobs or containers that may open any device, as NAMESPACE/NAME or docker/NAME with an optional final *, @nvidia-gpu-operator or @sriov-network-operator
    #[arg(long, env = "ALLOCGUARD_INFRASTRUCTURE", value_name = "PATTERN", value_delimiter = ',')]
    #[merge(strategy = merge::vec::overwrite_empty)]
    infrastructure: Vec<String>,

    /// Device nodes that count as managed even while nobody has them; a final * matches any ending
    #[arg(long, env = "ALLOCGUARD_MANAGED_DEVICES", value_name = "PATH", value_delimiter = ',')]
    #[serde(alias = "managed-devices")]
    #[merge(strategy = merge::vec::overwrite_empty)]
    pub managed_devices: Vec<String>,

    /// In enforce, also refuse managed devices that are allocated to nobody [default: false]
    #[arg(long, env = "ALLOCGUARD_REFUSE_UNALLOCATED", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "refuse-unallocated")]
    refuse_unallocated: Option<bool>,

    /// Let node agents, such as a DaemonSet that mounts /dev, open any GPU [default: true]
    #[arg(long, env = "ALLOCGUARD_OBSERVERS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    observers: Option<bool>,

    /// In enforce, how long a pod's start may be held for its device plugin [default: 5m]
    #[arg(long, env = "ALLOCGUARD_LONGEST_HOLD", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(alias = "longest-hold", deserialize_with = "duration")]
    longest_hold: Option<Duration>,

    /// Folders of CDI specs, of which a later one wins [default: /etc/cdi,/var/run/cdi]
    #[arg(long, env = "ALLOCGUARD_CDI_DIRS", value_name = "DIR", value_delimiter = ',')]
    #[serde(alias = "cdi-dirs")]
    #[merge(strategy = merge::vec::overwrite_empty)]
    cdi_dirs: Vec<PathBuf>,

    /// How long a plugin may be away before it counts as lost [default: 10s]
    #[arg(long, env = "ALLOCGUARD_PLUGIN_GRACE", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(alias = "plugin-grace", deserialize_with = "duration")]
    plugin_grace: Option<Duration>,

    /// More folders with plugins' sockets, beside the kubelet's and NRI's
    #[arg(long, env = "ALLOCGUARD_SOCKET_DIRS", value_name = "DIR", value_delimiter = ',')]
    #[serde(alias = "socket-dirs")]
    #[merge(strategy = merge::vec::overwrite_empty)]
    pub socket_dirs: Vec<PathBuf>,

    /// In enforce, refuse to remove or replace another's live socket [default: false]
    #[arg(long, env = "ALLOCGUARD_REFUSE_TAKEOVER", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "refuse-takeover")]
    refuse_takeover: Option<bool>,

    /// NRI sockets that are not named nri.sock
    #[arg(long, env = "ALLOCGUARD_NRI_SOCKETS", value_name = "PATH", value_delimiter = ',')]
    #[serde(alias = "nri-sockets")]
    #[merge(strategy = merge::vec::overwrite_empty)]
    pub nri_sockets: Vec<PathBuf>,

    /// On a node with an NRI socket, hook Unix socket sends to learn plugins' names [default: true]
    #[arg(long, env = "ALLOCGUARD_WATCH_NRI", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "watch-nri")]
    watch_nri: Option<bool>,

    /// In enforce, keep only one connection of each NRI plugin [default: true]
    #[arg(long, env = "ALLOCGUARD_END_NRI_DUPLICATES", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "end-nri-duplicates")]
    end_nri_duplicates: Option<bool>,

    /// How to reach the Kubernetes API [default: $KUBECONFIG, or the pod's service account]
    #[arg(long, env = "ALLOCGUARD_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// With access to the Kubernetes API, publish findings as Events and a node condition [default: true]
    #[arg(long, env = "ALLOCGUARD_REPORT_TO_CLUSTER", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "report-to-cluster")]
    pub report_to_cluster: Option<bool>,

    /// Suspend refusals and repairs while the Kubernetes node has this label, with any value but false
    #[arg(long, env = "ALLOCGUARD_DISARM_LABEL", value_name = "KEY")]
    #[serde(alias = "disarm-label")]
    pub disarm_label: Option<String>,

    /// The set of nodes that this one counts to, for `kubectl allocguard` and for --taint-share [default: default]
    #[arg(long, env = "ALLOCGUARD_POOL", value_name = "NAME")]
    pool: Option<String>,

    /// Taint the Kubernetes node NoSchedule while a critical finding has lasted this long [default: never]
    #[arg(long, env = "ALLOCGUARD_TAINT_AFTER", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(alias = "taint-after", deserialize_with = "duration")]
    pub taint_after: Option<Duration>,

    /// The most nodes of a pool that are tainted at once, in percent [default: 10]
    #[arg(long, env = "ALLOCGUARD_TAINT_SHARE", value_name = "PERCENT")]
    #[serde(alias = "taint-share")]
    taint_share: Option<usize>,

    /// How often the exporter updates the NodeResourceTopology object [default: 1m]
    #[arg(long, env = "ALLOCGUARD_TOPOLOGY_PERIOD", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(alias = "topology-period", deserialize_with = "duration")]
    topology_period: Option<Duration>,

    /// Take allocations from Koordinator too [default: if the API shows that it is in use on this node]
    #[arg(long, env = "ALLOCGUARD_KOORDINATOR", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub koordinator: Option<bool>,

    /// Whose word counts where Koordinator and the kubelet disagree [default: neither's]
    #[arg(long, env = "ALLOCGUARD_AUTHORITY")]
    pub authority: Option<Authority>,

    /// Take allocations from Nomad alone, or never [default: beside any kubelet, if a Nomad client runs]
    #[arg(long, env = "ALLOCGUARD_NOMAD", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub nomad: Option<bool>,

    /// A file with the secret of Nomad's ACL token, which can change while the agent runs [default: $NOMAD_TOKEN]
    #[arg(long, env = "ALLOCGUARD_NOMAD_TOKEN_FILE", value_name = "FILE")]
    #[serde(alias = "nomad-token-file")]
    pub nomad_token_file: Option<PathBuf>,

    /// Act on the promises of the DRA driver for CPUs, or ignore it [default: only report on it]
    #[arg(long, env = "ALLOCGUARD_DRA_CPU", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "dra-cpu")]
    pub dra_cpu: Option<bool>,

    /// Act on the promises of NRI's topology-aware or balloons policy, or ignore it [default: only report on it]
    #[arg(long, env = "ALLOCGUARD_NRI_POLICY", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "nri-policy")]
    pub nri_policy: Option<bool>,

    /// Act on the promises of Docker, or ignore it [default: only report on it beside a kubelet, Nomad or a ledger file]
    #[arg(long, env = "ALLOCGUARD_DOCKER", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub docker: Option<bool>,

    /// Act on the promises of Podman, or ignore it [default: only report on it beside a kubelet, Nomad or a ledger file]
    #[arg(long, env = "ALLOCGUARD_PODMAN", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub podman: Option<bool>,

    /// Act on the promises of Slurm, or ignore it [default: only report on it beside a kubelet, Nomad or a ledger file]
    #[arg(long, env = "ALLOCGUARD_SLURM", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub slurm: Option<bool>,

    /// Act on the promises of libvirt, or ignore it [default: only report on it beside a kubelet, Nomad or a ledger file]
    #[arg(long, env = "ALLOCGUARD_LIBVIRT", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    pub libvirt: Option<bool>,

    /// The folder for the journal, silences and sinks' cursors [default: /var/lib/allocguard]
    #[arg(long, env = "ALLOCGUARD_STATE_DIR", value_name = "DIR")]
    #[serde(alias = "state-dir")]
    state_dir: Option<PathBuf>,

    /// How large the journal may grow [default: 128Mi]
    #[arg(long, env = "ALLOCGUARD_JOURNAL_SIZE", value_name = "BYTES")]
    #[serde(alias = "journal-size")]
    journal_size: Option<Quantity>,

    /// How long the journal keeps a record [default: 30d]
    #[arg(long, env = "ALLOCGUARD_JOURNAL_AGE", value_name = "DURATION", value_parser = humantime::parse_duration)]
    #[serde(alias = "journal-age", deserialize_with = "duration")]
    journal_age: Option<Duration>,

    /// Also log the cpuset writes that change nothing, or concern no workload and no exclusive CPU [default: false]
    #[arg(long, env = "ALLOCGUARD_LOG_ALL_WRITES", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[serde(alias = "log-all-writes")]
    log_all_writes: Option<bool>,

    /// Send records as OTLP logs over HTTP, such as to http://localhost:4318
    #[arg(long, env = "ALLOCGUARD_OTLP_URL", value_name = "URL", hide_env_values = true)]
    #[serde(alias = "otlp-url")]
    otlp_url: Option<String>,

    /// POST records here, as JSON arrays
    #[arg(long, env = "ALLOCGUARD_WEBHOOK_URL", value_name = "URL", hide_env_values = true)]
    #[serde(alias = "webhook-url")]
    webhook_url: Option<String>,

    /// error, warn, info or debug [default: info]
    #[arg(long, env = "ALLOCGUARD_LOG_LEVEL", value_name = "LEVEL")]
    #[serde(alias = "log-level")]
    log_level: Option<String>,

    #[arg(skip)]
    #[serde(rename = "override", alias = "overrides")]
    #[merge(strategy = merge::vec::overwrite_empty)]
    overrides: Vec<Override>,

    #[arg(skip)]
    #[serde(rename = "sink", alias = "sinks")]
    #[merge(strategy = merge::vec::overwrite_empty)]
    sinks: Vec<Sink>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Authority {
    Koordinator,
    Kubelet,
}

pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(deserializer)?;
    let invalid =
        |error| serde::de::Error::custom(format!("{text:?} is not a duration such as \"30s\" ({error})"));
    humantime::parse_duration(&text).map(Some).map_err(invalid)
}

/// Reads a variable of the environment. An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

impl Settings {
    pub fn modes(&self) -> Modes {
        Modes { default: self.mode.unwrap_or_default(), overrides: self.overrides.clone() }
    }

    pub fn engine(&self) -> engine::Settings {
        let default = engine::Settings::default();
        let started = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        engine::Settings {
            modes: self.modes(),
            narrow_early: self.narrow_early.unwrap_or(default.narrow_early),
            shared_cpus: self.shared_cpus.clone().unwrap_or_default(),
            action_limit: self.action_limit.unwrap_or(default.action_limit),
            observers: self.observers.unwrap_or(default.observers),
            refuse_unallocated: self.refuse_unallocated.unwrap_or(default.refuse_unallocated),
            longest_hold: self.longest_hold.unwrap_or(default.longest_hold),
            lease: self.lease(),
            plugin_grace: self.plugin_grace.unwrap_or(default.plugin_grace),
            end_nri_duplicates: self.end_nri_duplicates.unwrap_or(default.end_nri_duplicates),
            refuse_takeover: self.refuse_takeover.unwrap_or(default.refuse_takeover),
            topology_period: self.topology_period.unwrap_or(default.topology_period),
            log_all_writes: self.log_all_writes.unwrap_or(default.log_all_writes),
            intrusion_threshold: self.intrusion_threshold.unwrap_or(default.intrusion_threshold),
            fence: self.fence.unwrap_or(default.fence),
            id_prefix: format!("{:x}", started.as_millis()),
        }
    }

    /// What `doctor` tries.
    pub fn with_every_hook(&self) -> Self {
        Self {
            mode: Some(Mode::Enforce),
            refuse_takeover: Some(true),
            lease: self.lease,
            trace_intruders: self.trace_intruders,
            ..Self::default()
        }
    }

    pub fn traces_intruders(&self) -> bool {
        self.trace_intruders.unwrap_or(false)
    }

    pub fn watches_nri(&self) -> bool {
        self.watch_nri.unwrap_or(true)
    }

    pub fn ends_nri_duplicates(&self) -> bool {
        self.engine().end_nri_duplicates && self.modes().of(Rule::NriDuplicate, None) == Mode::Enforce
    }

    pub fn refuses_takeover(&self) -> bool {
        self.engine().refuse_takeover && self.modes().mildest_of(Rule::SocketCollision) == Mode::Enforce
    }

    pub fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or(DEFAULT_LISTEN.into())
    }

    pub fn cdi_dirs(&self) -> Vec<PathBuf> {
        if self.cdi_dirs.is_empty() {
            cdi::DEFAULT_FOLDERS.map(PathBuf::from).into()
        } else {
            self.cdi_dirs.clone()
        }
    }

    pub fn state_dir(&self) -> PathBuf {
        let path = self.state_dir.clone().unwrap_or_else(|| DEFAULT_STATE_DIR.into());
        std::path::absolute(&path).unwrap_or(path)
    }

    pub fn journal_limits(&self) -> Limits {
        Limits {
            bytes: self.journal_size.map_or(128 << 20, |size| size.whole().unwrap_or(0)),
            age: self.journal_age.unwrap_or(Duration::from_secs(30 * 86_400)),
        }
    }

    pub fn sinks(&self) -> Vec<Sink> {
        let plain = [(SinkKind::Otlp, &self.otlp_url), (SinkKind::Webhook, &self.webhook_url)];
        let plain = plain
            .into_iter()
            .filter_map(|(kind, url)| Some(Sink::plain(kind, url.as_ref().filter(|url| !url.is_empty())?)));
        let mut sinks: Vec<_> = plain.chain(self.sinks.iter().cloned()).collect();
        otel_variables::apply(&mut sinks, &variable);
        sinks
    }

    /// The first setting that differs, of those that a running agent cannot change.
    pub fn needs_restart(&self, running: &Self) -> Option<&'static str> {
        let changes = [
            ("listen", self.listen() != running.listen()),
            ("state_dir", self.state_dir() != running.state_dir()),
            ("node_name", self.node_name != running.node_name),
            ("log_level", self.log_level().ok() != running.log_level().ok()),
        ];
        changes.into_iter().find(|(_, differs)| *differs).map(|(key, _)| key)
    }

    pub fn pool(&self) -> &str {
        self.pool.as_deref().unwrap_or("default")
    }

    pub fn taint_share(&self) -> usize {
        self.taint_share.unwrap_or(10)
    }

    pub fn lease(&self) -> Duration {
        self.lease.unwrap_or_else(|| engine::Settings::default().lease)
    }

    pub fn log_level(&self) -> Result<tracing::Level> {
        let level = self.log_level.as_deref().unwrap_or("info");
        level
            .parse()
            .ok()
            .with_context(|| format!("log level {level:?} is not one of error, warn, info and debug"))
    }

    pub fn node_name(&self) -> String {
        let host = || nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
        self.node_name.clone().filter(|name| !name.is_empty()).unwrap_or_else(host)
    }

    pub fn is_infrastructure(&self, name: &WorkloadName) -> bool {
        let own = [&name.pod, &name.job, &name.domain, &name.container].into_iter().flatten().next();
        let (Some(namespace), Some(pod)) = (name.namespace.as_ref().or(name.authority.as_ref()), own) else {
            return false;
        };
        self.infrastructure.iter().any(|pattern| infrastructure::matches(pattern, namespace, pod))
    }
}
