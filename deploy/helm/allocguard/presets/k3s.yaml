# Not run. The kubelet is part of the k3s process, and keeps the usual root.
hostCopy: /opt/allocguard/allocguard
config:
  kubelet_root: /var/lib/kubelet
