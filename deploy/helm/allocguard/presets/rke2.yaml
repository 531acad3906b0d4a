# Not run. With rke2's SELinux policy, a container needs this type to reach the host.
hostCopy: /opt/allocguard/allocguard
seLinuxOptions: {type: spc_t}
