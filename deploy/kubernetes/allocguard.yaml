# Made from deploy/helm/allocguard by `cargo xtask manifests`. Change the chart, and not this file.
---
# Source: allocguard/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: "allocguard"
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/audit: privileged
    pod-security.kubernetes.io/warn: privileged
---
# Source: allocguard/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: allocguard
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
---
# Source: allocguard/templates/daemonsets.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: allocguard
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
data:
  config.yaml: |
    disarm_label: allocguard/disarmed
    mode: audit
    report_to_cluster: true
---
# Source: allocguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: allocguard
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  - {apiGroups: [topology.node.k8s.io], resources: [noderesourcetopologies], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
# Source: allocguard/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: allocguard
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: allocguard}
subjects: [{kind: ServiceAccount, name: allocguard, namespace: "allocguard"}]
---
# Source: allocguard/templates/daemonsets.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: allocguard
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: allocguard
      app.kubernetes.io/instance: "allocguard"
      allocguard/pool: "default"
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: allocguard
        app.kubernetes.io/instance: "allocguard"
        allocguard/pool: "default"
      annotations:
        allocguard/config-checksum: "ef327a9c6cf12115a623e647ce9c7aee3f65dad1e67038904768ce330aa22cdb"
    spec:
      serviceAccountName: allocguard
      priorityClassName: "system-node-critical"
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      tolerations:
        - operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: allocguard
          image: "localhost/allocguard:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          env:
            - {name: ALLOCGUARD_ENTER_HOST, value: "true"}
            - {name: ALLOCGUARD_CONFIG, value: /etc/allocguard/config.yaml}
            - {name: ALLOCGUARD_LISTEN, value: "127.0.0.1:9478"}
            - {name: ALLOCGUARD_HOST_COPY, value: "/opt/allocguard/allocguard"}
            - {name: ALLOCGUARD_KEEP_JOURNAL, value: "false"}
            - {name: ALLOCGUARD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            privileged: true
          resources:
            limits:
              cpu: "1"
              memory: 256Mi
            requests:
              cpu: 20m
              memory: 64Mi
          startupProbe:
            exec: {command: [allocguard, holds-node]}
            periodSeconds: 3
            timeoutSeconds: 10
            failureThreshold: 60
          readinessProbe:
            httpGet: {host: "127.0.0.1", port: 9478, path: /readyz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          livenessProbe:
            httpGet: {host: "127.0.0.1", port: 9478, path: /healthz}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: [{name: config, mountPath: /etc/allocguard, readOnly: true}]
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: allocguard}
