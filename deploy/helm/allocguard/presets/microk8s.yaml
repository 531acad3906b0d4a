# Not run. The kubelet is part of kubelite, and its files are the snap's.
hostCopy: /opt/allocguard/allocguard
config:
  kubelet_root: /var/snap/microk8s/common/var/lib/kubelet
