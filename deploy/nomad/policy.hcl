# The least that allocguard needs of Nomad's ACLs.
agent {
  policy = "read"
}

node {
  policy = "read"
}

namespace "*" {
  capabilities = ["read-job"]
}
