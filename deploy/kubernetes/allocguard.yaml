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
# Source: allocguard/templates/fleet.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: guardednodes.allocguard.internal
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
spec:
  group: allocguard.internal
  names: {kind: GuardedNode, plural: guardednodes, singular: guardednode}
  scope: Cluster
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .status.mode}
        - {name: Critical, type: integer, jsonPath: .status.open.critical}
        - {name: Warning, type: integer, jsonPath: .status.open.warning}
        - {name: Heartbeat, type: date, jsonPath: .status.heartbeat}
      schema:
        openAPIV3Schema:
          description: What allocguard's agent last said of its node. Read it with `kubectl allocguard status`.
          type: object
          properties:
            status: {type: object, x-kubernetes-preserve-unknown-fields: true, x-kubernetes-map-type: atomic}
---
# Source: allocguard/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: allocguard-viewer
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
rules:
  - {apiGroups: [allocguard.internal], resources: [guardednodes], verbs: [get, list, watch]}
---
# Source: allocguard/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: allocguard-operator
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
rules:
  - {apiGroups: [allocguard.internal], resources: [guardednodes], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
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
  - {apiGroups: [allocguard.internal], resources: [guardednodes], verbs: [create, patch]}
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
# Source: allocguard/templates/fleet.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: allocguard-operator
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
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
  minReadySeconds: 120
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
      priorityClassName: "system-node-critical"
      serviceAccountName: allocguard
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      tolerations:
        - operator: Exists
        - key: allocguard/broken
          operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: allocguard}
      containers:
        - name: allocguard
          args: [run]
          image: "localhost/allocguard:0.1.0"
          imagePullPolicy: IfNotPresent
          env:
            - {name: ALLOCGUARD_ENTER_HOST, value: "true"}
            - {name: ALLOCGUARD_CONFIG, value: /etc/allocguard/config.yaml}
            - {name: ALLOCGUARD_LISTEN, value: "127.0.0.1:9478"}
            - {name: ALLOCGUARD_HOST_COPY, value: "/opt/allocguard/allocguard"}
            - {name: ALLOCGUARD_KEEP_JOURNAL, value: "false"}
            - {name: ALLOCGUARD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ALLOCGUARD_POOL, value: "default"}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: ALLOCGUARD_POD, value: "allocguard/$(POD_NAME)"}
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
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: [{name: config, mountPath: /etc/allocguard, readOnly: true}]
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
---
# Source: allocguard/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: allocguard
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status, events], operations: [CREATE, UPDATE]}
      - {apiGroups: [allocguard.internal], apiVersions: ["*"], resources: [guardednodes], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:allocguard:allocguard"
  variables:
    - name: node
      expression: request.userInfo.extra[?"authentication.kubernetes.io/node-name"][0].orValue("")
    - {name: kind, expression: request.resource.resource}
    - {name: after, expression: dyn(object)}
    - {name: before, expression: dyn(oldObject)}
  validations:
    - message: an agent may write only for its own node
      reason: Forbidden
      expression: >-
        variables.node != "" && (variables.kind == "events"
          ? variables.after.?source.?host.orValue("") == variables.node
            && (variables.after.involvedObject.?kind.orValue("") != "Node" || variables.after.involvedObject.name == variables.node)
            && (oldObject == null || variables.before.?source.?host.orValue("") == variables.node)
          : variables.after.metadata.name == variables.node)
    - message: an agent may change only its own condition and its own taint
      reason: Forbidden
      expression: >-
        variables.kind != "nodes" || (
          variables.after.?metadata.?labels == variables.before.?metadata.?labels &&
          variables.after.?metadata.?annotations == variables.before.?metadata.?annotations &&
          variables.after.?metadata.?ownerReferences == variables.before.?metadata.?ownerReferences &&
          variables.after.?metadata.?finalizers == variables.before.?metadata.?finalizers &&
          variables.after.?spec.?unschedulable == variables.before.?spec.?unschedulable &&
          variables.after.?spec.?podCIDRs == variables.before.?spec.?podCIDRs &&
          variables.after.?spec.?providerID == variables.before.?spec.?providerID &&
          variables.after.?spec.?configSource == variables.before.?spec.?configSource &&
          variables.after.?status.?config == variables.before.?status.?config &&
          variables.after.?status.?phase == variables.before.?status.?phase &&
          variables.after.?status.?runtimeHandlers == variables.before.?status.?runtimeHandlers &&
          variables.after.?status.?features == variables.before.?status.?features &&
          variables.after.?status.?capacity == variables.before.?status.?capacity &&
          variables.after.?status.?allocatable == variables.before.?status.?allocatable &&
          variables.after.?status.?addresses == variables.before.?status.?addresses &&
          variables.after.?status.?nodeInfo == variables.before.?status.?nodeInfo &&
          variables.after.?status.?daemonEndpoints == variables.before.?status.?daemonEndpoints &&
          variables.after.?status.?volumesInUse == variables.before.?status.?volumesInUse &&
          variables.after.?status.?volumesAttached == variables.before.?status.?volumesAttached &&
          variables.after.?status.?images == variables.before.?status.?images &&
          variables.after.?status.?conditions.orValue([]).filter(one, one.type != "AllocationsIntact")
            == variables.before.?status.?conditions.orValue([]).filter(one, one.type != "AllocationsIntact") &&
          variables.after.?spec.?taints.orValue([]).filter(one, one.key != "allocguard/broken" || one.effect != "NoSchedule")
            == variables.before.?spec.?taints.orValue([]).filter(one, one.key != "allocguard/broken" || one.effect != "NoSchedule"))
---
# Source: allocguard/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: allocguard
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
spec:
  policyName: allocguard
  validationActions: [Deny]
