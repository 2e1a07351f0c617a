# The least that consul-shim's fallback token needs. Consul Enterprise takes fallback-policy-enterprise.hcl.
#
#   consul acl policy create -name consul-shim -rules @fallback-policy.hcl
#   consul acl token create -description consul-shim -policy-name consul-shim

# To learn an agent's node name and connection limit.
agent_prefix "" {
  policy = "read"
}

# To see members and catalog rows. Lists are silently empty without it.
# Make it "write" only if checks that belong to no service must be rescued too.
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

# To see every instance, and to remove one.
service_prefix "" {
  policy = "write"
}
