# Any node with a plain kubelet. The agent finds its files and its runtime from the running process.
hostCopy: /opt/allocguard/allocguard
