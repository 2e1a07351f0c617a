# The least that consul-shim's fallback token needs on Consul Enterprise, where it must cover every namespace.
# Create the policy and the token in the default namespace of the agent's partition:
#
#   consul acl policy create -name consul-shim -rules @fallback-policy-enterprise.hcl
#   consul acl token create -description consul-shim -policy-name consul-shim

# To learn an agent's node name, partition and connection limit.
agent_prefix "" {
  policy = "read"
}

# To see members and catalog entries. Lists are silently empty without it.
node_prefix "" {
  policy = "read"
}

# To learn of `consul-shim pause`. Only operators should write it.
key "consul-shim/paused" {
  policy = "read"
}

# For --publish, and to clear the records of nodes that have left.
key_prefix "consul-shim/nodes/" {
  policy = "write"
}

# Rules reach other namespaces only from inside this block.
namespace_prefix "" {
  node_prefix "" {
    policy = "read"
  }

  # To see every instance, and to remove one.
  service_prefix "" {
    policy = "write"
  }
}
