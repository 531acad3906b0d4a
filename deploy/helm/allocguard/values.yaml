image:
  # The name under which the archive from `cargo xtask dist` is imported. Set it if you push the image to a registry.
  repository: localhost/allocguard
  # Default: the chart's version.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# audit, repair or enforce, for the nodes that are in no pool.
mode: audit

# More keys of the configuration file, such as `infrastructure` or `sink`. A change rolls the pods.
# An absolute path is the host's. A relative one names a key of one of the `secrets`.
# A sink's kind is otlp, webhook, journald or syslog. The last two reach the host's own sockets, with no mount.
#   sink: [{kind: journald}, {kind: syslog, url: "tls://logs.example", ca_file: ca.pem}]
config: {}

# Secrets whose keys appear as files beside the configuration, for sinks' tokens and certificates.
secrets: []

# Nodes with settings of their own. Each pool is a DaemonSet, and a node is in the first that matches.
# A pool's `image` and `resources` are merged over the chart's, and its `tolerations` take the place of those.
#   - name: canary
#     label: example.com/pool
#     values: [dpdk]
#     mode: enforce
#     config: {refuse_unallocated: true}
#     image: {tag: next}
#     resources: {limits: {memory: 512Mi}}
#     tolerations: [{key: dpdk, operator: Exists}]
pools: []

# A node with this label refuses and repairs nothing. Empty: none.
disarmLabel: allocguard/disarmed

# Publish findings as Events and as the node condition AllocationsIntact, and each node's state for `kubectl allocguard`.
reportToCluster: true

# On Kubernetes 1.30 or later, let each agent write only its own node's condition, taint, state and Events.
admissionPolicy: true

# Taint a node allocguard/broken:NoSchedule while it has a critical finding. That evicts no pod.
taint:
  enabled: false
  # How long the finding must have lasted.
  after: 5m
  # The most nodes of a pool that are tainted at once, in percent and rounded down.
  share: 10

# Subjects to bind to the two roles of `kubectl allocguard`, such as {kind: Group, name: sre}.
access:
  # `status` and `findings`.
  viewers: []
  # All commands. They can execute in the agents' pods, and so are root on every node.
  operators: []

# kubeadm, k3s, rke2, microk8s or openshift. Only kubeadm's has been run. See the files in presets/.
preset: kubeadm

# Where the pod copies the binary, for `disarm` and `unload` over SSH. null: the preset's. Empty: nowhere.
hostCopy: null

# With false, the container gets `capabilities` and no others. It can still do all that root on the host can.
privileged: true
capabilities:
  - BPF # with PERFMON and SYS_ADMIN: to load the programs
  - DAC_OVERRIDE # the files of other users' processes
  - MKNOD # the start-up trial's device node
  - NET_ADMIN # device programs of cgroups
  - PERFMON
  - SYS_ADMIN # with SYS_CHROOT: to enter the host's mounts
  - SYS_CHROOT
  - SYS_NICE # for the fence to keep host threads pinned, before Linux 6.2
  - SYS_PTRACE # other processes' descriptors and roots
  - SYS_RESOURCE # locked memory for maps, before Linux 5.11

# null: the preset's.
seLinuxOptions: null

# The CPU request must be under one CPU, so that the pod never gets exclusive ones.
resources:
  requests: {cpu: 20m, memory: 64Mi}
  limits: {cpu: "1", memory: 256Mi}

priorityClassName: system-node-critical
tolerations: [{operator: Exists}]
nodeSelector: {kubernetes.io/os: linux}
podLabels: {}
podAnnotations: {}

# More variables, for the agent and for the uninstall hook. Sinks honour OTEL_EXPORTER_OTLP_* and the proxy variables.
env: {}

# How many nodes of a pool are upgraded at once. In enforce the new pod starts before the old one goes.
upgradeAtOnce: 10%
# How long a new pod must stay ready before the upgrade goes on, so that one which soon fails stops it.
minReadySeconds: 120

namespace:
  # Also render the namespace, with the labels that Pod Security needs. For `helm template`.
  create: false

metrics:
  # On the host's network. Default: 127.0.0.1, or 0.0.0.0 with a PodMonitor.
  address: ""
  port: 9478
  # These two need the Prometheus operator's kinds.
  podMonitor: {enabled: false, labels: {}}
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

test:
  # How long `helm test` waits for all nodes. Keep it under Helm's own --timeout.
  timeout: 4m

uninstall:
  # Leave /var/lib/allocguard on the nodes.
  keepJournal: false
  # How long the hook waits for all nodes. Keep it under Helm's own --timeout.
  timeout: 4m
