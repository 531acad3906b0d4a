//! The top-level keys of a `KubeletConfiguration`, as of Kubernetes 1.37.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::Value;

/// These tell a kubelet's settings from another program's, so `cgroupDriver` is not among them.
pub const OF_ALLOCATION: [&str; 11] = [
    "cpuManagerPolicy",
    "cpuManagerPolicyOptions",
    "cpuManagerReconcilePeriod",
    "kubeReserved",
    "memoryManagerPolicy",
    "reservedMemory",
    "reservedSystemCPUs",
    "systemReserved",
    "topologyManagerPolicy",
    "topologyManagerPolicyOptions",
    "topologyManagerScope",
];
/// A key that is this many edits from a known one is taken for a slip of the hand.
const MAX_EDITS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Text,
    Switch,
    Number,
    Duration,
    List,
    TextMap,
    Map,
}

const BY_SHAPE: [(Shape, &str); 7] = [
    (
        Shape::Text,
        "address apiVersion cgroupDriver cgroupRoot clusterDomain configMapAndSecretChangeDetectionStrategy \
         containerLogMaxSize containerRuntimeEndpoint contentType cpuManagerPolicy hairpinMode \
         healthzBindAddress imagePullCredentialsVerificationPolicy imageServiceEndpoint kind kubeletCgroups \
         kubeReservedCgroup memoryManagerPolicy memoryReservationPolicy podCIDR podLogsDir providerID \
         reservedSystemCPUs resolvConf showHiddenMetricsForVersion staticPodPath staticPodURL systemCgroups \
         systemReservedCgroup tlsCertFile tlsMinVersion tlsPrivateKeyFile topologyManagerPolicy \
         topologyManagerScope volumePluginDir",
    ),
    (
        Shape::Switch,
        "cgroupsPerQOS cpuCFSQuota enableContentionProfiling enableControllerAttachDetach \
         enableDebugFlagsHandler enableDebuggingHandlers enableProfilingHandler enableServer \
         enableSystemLogHandler enableSystemLogQuery failCgroupV1 failSwapOn kernelMemcgNotification \
         localStorageCapacityIsolation makeIPTablesUtilChains mergeDefaultEvictionSettings \
         protectKernelDefaults registerNode rotateCertificates runOnce seccompDefault serializeImagePulls \
         serverTLSBootstrap singleProcessOOMKill",
    ),
    (
        Shape::Number,
        "containerLogMaxFiles containerLogMaxWorkers eventBurst eventRecordQPS evictionMaxPodGracePeriod \
         healthzPort imageGCHighThresholdPercent imageGCLowThresholdPercent iptablesDropBit \
         iptablesMasqueradeBit kubeAPIBurst kubeAPIQPS maxOpenFiles maxParallelImagePulls maxPods \
         memoryThrottlingFactor nodeLeaseDurationSeconds nodeStatusMaxImages oomScoreAdj podPidsLimit \
         podsPerCore port readOnlyPort registryBurst registryPullQPS",
    ),
    (
        Shape::Duration,
        "containerLogMonitorInterval cpuCFSQuotaPeriod cpuManagerReconcilePeriod \
         evictionPressureTransitionPeriod fileCheckFrequency httpCheckFrequency imageMaximumGCAge \
         imageMinimumGCAge nodeStatusReportFrequency nodeStatusUpdateFrequency runtimeRequestTimeout \
         shutdownGracePeriod shutdownGracePeriodCriticalPods streamingConnectionIdleTimeout syncFrequency \
         volumeStatsAggPeriod",
    ),
    (
        Shape::List,
        "allowedUnsafeSysctls clusterDNS enforceNodeAllocatable preloadedImagesVerificationAllowlist \
         registerWithTaints reservedMemory shutdownGracePeriodByPodPriority tlsCipherSuites \
         tlsCurvePreferences",
    ),
    (
        Shape::TextMap,
        "cpuManagerPolicyOptions defaultPodSysctls evictionHard evictionMinimumReclaim evictionSoft \
         evictionSoftGracePeriod kubeReserved qosReserved systemReserved topologyManagerPolicyOptions",
    ),
    (
        Shape::Map,
        "authentication authorization crashLoopBackOff featureGates logging memorySwap staticPodURLHeader \
         tracing userNamespaces",
    ),
];

static BY_LOWER_CASE: LazyLock<BTreeMap<String, (&str, Shape)>> = LazyLock::new(|| {
    let all = BY_SHAPE.into_iter().flat_map(|(shape, names)| names.split(' ').map(move |name| (name, shape)));
    all.map(|key| (key.0.to_ascii_lowercase(), key)).collect()
});

/// Returns the key as the kubelet spells it.
pub fn in_any_case(name: &str) -> Option<(&'static str, Shape)> {
    BY_LOWER_CASE.get(&name.to_ascii_lowercase()).copied()
}

pub fn is_exact(name: &str) -> bool {
    in_any_case(name).is_some_and(|(own, _)| own == name)
}

/// The key that was likely meant by one that is miscased, mistyped, or written as its flag is.
pub fn meant_by(name: &str) -> Option<&'static str> {
    let name = name
        .to_ascii_lowercase()
        .replace(|letter: char| !letter.is_alphanumeric(), "")
        .replace("reservedcpus", "reservedsystemcpus");
    let alike = BY_LOWER_CASE.iter().filter(|(known, _)| known.len().abs_diff(name.len()) <= MAX_EDITS);
    let (edits, key) = alike.map(|(known, (key, _))| (strsim::osa_distance(known, &name), *key)).min()?;
    (edits <= MAX_EDITS && edits * 4 < key.len()).then_some(key)
}

/// Go's syntax, which has neither spaces nor days.
fn is_duration(text: &str) -> bool {
    let text = text.trim_start_matches(['+', '-']);
    let is_digit = |letter: char| letter.is_ascii_digit() || letter == '.';
    let mut units = text.split(is_digit).filter(|unit| !unit.is_empty());
    let are_known = units.all(|unit| ["ns", "us", "µs", "μs", "ms", "s", "m", "h"].contains(&unit));
    text == "0" || (text.starts_with(is_digit) && !text.ends_with(is_digit) && are_known)
}

impl Shape {
    pub fn fits(self, value: &Value) -> bool {
        match (self, value) {
            (_, Value::Null)
            | (Self::Text, Value::String(_))
            | (Self::Switch, Value::Bool(_))
            | (Self::Number, Value::Number(_))
            | (Self::List, Value::Array(_))
            | (Self::Map, Value::Object(_)) => true,
            (Self::Duration, Value::String(text)) => is_duration(text),
            (Self::TextMap, Value::Object(map)) => map.values().all(|value| Self::Text.fits(value)),
            _ => false,
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Text => "a string",
            Self::Switch => "true or false, without quotes",
            Self::Number => "a number, without quotes",
            Self::Duration => "a duration such as 10s",
            Self::List => "a list",
            Self::TextMap => "a map of strings, with numbers and true or false in quotes",
            Self::Map => "a map",
        }
    }
}
