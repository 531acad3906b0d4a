# Made from deploy/helm/allocguard by `cargo xtask manifests`. Change the chart, and not this file.
---
# Source: allocguard/templates/uninstall.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: allocguard-uninstall
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
# Source: allocguard/templates/uninstall.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: allocguard-uninstall
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "0"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules: [{apiGroups: [apps], resources: [daemonsets], resourceNames: ["allocguard"], verbs: [get, patch]}]
---
# Source: allocguard/templates/uninstall.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: allocguard-uninstall
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: allocguard-uninstall}
subjects: [{kind: ServiceAccount, name: allocguard-uninstall, namespace: "allocguard"}]
---
# Source: allocguard/templates/uninstall.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: allocguard-uninstall
  namespace: "allocguard"
  labels:
    app.kubernetes.io/name: allocguard
    app.kubernetes.io/instance: "allocguard"
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: allocguard
        app.kubernetes.io/instance: "allocguard"
    spec:
      serviceAccountName: allocguard-uninstall
      restartPolicy: Never
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      enableServiceLinks: false
      tolerations:
        - operator: Exists
        - key: allocguard/broken
          operator: Exists
      nodeSelector:
        kubernetes.io/os: linux
      containers:
        - name: retire
          image: "localhost/allocguard:0.1.0"
          imagePullPolicy: IfNotPresent
          args: ["retire","--namespace","allocguard","--timeout","4m","allocguard"]
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
          terminationMessagePolicy: FallbackToLogsOnError
