apiVersion: v2
name: allocguard
description: Guards the exclusive CPUs and devices that the kubelet has promised
type: application
version: 0.1.0
appVersion: 0.1.0
# maxSurge for DaemonSets is on by default from 1.22.
kubeVersion: ">=1.22.0-0"
