{{- /* RBAC cannot tell one node's agent from another's. The token can: it names the node of its pod. */}}
{{- if and .Values.reportToCluster (ne (toString .Values.admissionPolicy) "false") (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version) }}
{{- $name := include "allocguard.name" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status, events], operations: [CREATE, UPDATE]}
      - {apiGroups: [allocguard.internal], apiVersions: ["*"], resources: [guardednodes], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: is-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ $name }}"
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
          {{- range list "metadata.?labels" "metadata.?annotations" "metadata.?ownerReferences" "metadata.?finalizers" "spec.?unschedulable" "spec.?podCIDRs" "spec.?providerID" "spec.?configSource" "status.?config" "status.?phase" "status.?runtimeHandlers" "status.?features" "status.?capacity" "status.?allocatable" "status.?addresses" "status.?nodeInfo" "status.?daemonEndpoints" "status.?volumesInUse" "status.?volumesAttached" "status.?images" }}
          variables.after.?{{ . }} == variables.before.?{{ . }} &&
          {{- end }}
          variables.after.?status.?conditions.orValue([]).filter(one, one.type != "AllocationsIntact")
            == variables.before.?status.?conditions.orValue([]).filter(one, one.type != "AllocationsIntact") &&
          variables.after.?spec.?taints.orValue([]).filter(one, one.key != "allocguard/broken" || one.effect != "NoSchedule")
            == variables.before.?spec.?taints.orValue([]).filter(one, one.key != "allocguard/broken" || one.effect != "NoSchedule"))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "allocguard.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
