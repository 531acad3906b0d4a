# Not run. Only /etc and /var can be written, and /usr/local is a link into /var.
hostCopy: /var/usrlocal/bin/allocguard
seLinuxOptions: {type: spc_t}
securityContextConstraints: true
namespaceLabels:
  security.openshift.io/scc.podSecurityLabelSync: "false"
