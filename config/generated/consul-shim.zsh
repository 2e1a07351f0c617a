#compdef consul-shim

autoload -U is-at-least

_consul-shim() {
    typeset -A opt_args
    typeset -a _arguments_options
    local ret=1

    if is-at-least 5.2; then
        _arguments_options=(-s -S -C)
    else
        _arguments_options=(-s -C)
    fi

    local context curcontext="$curcontext" state line
    _arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
'-V[Print version]' \
'--version[Print version]' \
":: :_consul-shim_commands" \
"*::: :->consul-shim" \
&& ret=0
    case $state in
    (consul-shim)
        words=($line[1] "${words[@]}")
        (( CURRENT += 1 ))
        curcontext="${curcontext%:*:*}:consul-shim-command-$line[1]:"
        case $line[1] in
            (serve)
_arguments "${_arguments_options[@]}" : \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
&& ret=0
;;
(sweep)
_arguments "${_arguments_options[@]}" : \
'--critical-for=[The same, but watch for this long and list only those that are critical throughout]:DURATION:_default' \
'*--node=[Only on this node. Repeatable]:NAME:_default' \
'*--service=[Only this service. Repeatable]:NAME:_default' \
'*--tag=[Only with this tag. Repeat it to require several]:TAG:_default' \
'*--node-meta=[Only on nodes with this metadata. Repeat it to require several]:KEY=VALUE:_default' \
'--namespace=[The namespace, on Consul Enterprise \[default\: the token'\''s\]]:NAME:_default' \
'--partition=[The admin partition, on Consul Enterprise \[default\: the token'\''s\]]:NAME:_default' \
'--max-removals=[Remove nothing if more than this many instances and nodes would go]:COUNT:_default' \
'--rate=[The most instances to remove in a second]:COUNT:_default' \
'--fallback-token-file=[The shim'\''s own token, which is used if CONSUL_HTTP_TOKEN and CONSUL_HTTP_TOKEN_FILE are not set]:FILE:_files' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'--agents[Compare every live agent with the catalog, not only the upstream]' \
'--critical[Also list instances on live nodes whose checks have all failed, and whose port is not open]' \
'--replaced[Also list instances that a newer one has replaced, on the same address and port]' \
'--probe[Also list instances with no passing check whose port refuses this host'\''s connection]' \
'(--apply)--check[Exit 2 if anything is suspect or out of sync, and 1 if a selected node does not exist]' \
'--force[Apply even if more than half of the members look dead]' \
'--apply[Remove what is listed]' \
'--json[Print JSON]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(purge)
_arguments "${_arguments_options[@]}" : \
'*--id=[Only the instance with this ID. Repeatable]:ID:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'*--node=[Only on this node. Repeatable]:NAME:_default' \
'*--service=[Only this service. Repeatable]:NAME:_default' \
'*--tag=[Only with this tag. Repeat it to require several]:TAG:_default' \
'*--node-meta=[Only on nodes with this metadata. Repeat it to require several]:KEY=VALUE:_default' \
'--namespace=[The namespace, on Consul Enterprise \[default\: the token'\''s\]]:NAME:_default' \
'--partition=[The admin partition, on Consul Enterprise \[default\: the token'\''s\]]:NAME:_default' \
'--max-removals=[Remove nothing if more than this many instances and nodes would go]:COUNT:_default' \
'--rate=[The most instances to remove in a second]:COUNT:_default' \
'--fallback-token-file=[The shim'\''s own token, which is used if CONSUL_HTTP_TOKEN and CONSUL_HTTP_TOKEN_FILE are not set]:FILE:_files' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'--apply[Remove what is listed]' \
'--json[Print JSON]' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
&& ret=0
;;
(doctor)
_arguments "${_arguments_options[@]}" : \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'--json[Print JSON]' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
&& ret=0
;;
(validate)
_arguments "${_arguments_options[@]}" : \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'-h[Print help (see more with '\''--help'\'')]' \
'--help[Print help (see more with '\''--help'\'')]' \
&& ret=0
;;
(status)
_arguments "${_arguments_options[@]}" : \
'--address=[The shim to ask \[default\: from --listen, preferring a unix socket\]]:ADDRESS:_default' \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'(--address)--fleet[Show every shim that has --publish, and the members that have none, by asking Consul]' \
'--json[Print JSON]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(history)
_arguments "${_arguments_options[@]}" : \
'--id=[Only the instances with this ID, which may be a glob, and those that went with them]:ID:_default' \
'--service=[Only instances of this service, which may be a glob]:NAME:_default' \
'--since=[Only from this time on\: a duration such as 2h or 3d, or a time such as 03\:00 or 2026-03-01T02\:55]:WHEN:_default' \
'--limit=[Show the newest so many]:COUNT:_default' \
'--address=[The shim to ask \[default\: from --listen, preferring a unix socket\]]:ADDRESS:_default' \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'(--address)--fleet[Search every shim that has --publish, by asking Consul]' \
'--json[Print JSON]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(restore)
_arguments "${_arguments_options[@]}" : \
'--id=[The instances with this ID, which may be a glob, and those that went with them]:ID:_default' \
'--service=[The instances of this service, which may be a glob]:NAME:_default' \
'--since=[What has left from this time on\: a duration such as 2h or 3d, or a time such as 03\:00 or 2026-03-01T02\:55]:WHEN:_default' \
'(--since)--from=[What sweep or purge has removed, going by its JSON report. This needs no running shim]:REPORT:_files' \
'--address=[The shim to ask \[default\: from --listen, preferring a unix socket\]]:ADDRESS:_default' \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'--apply[Restore what is listed]' \
'--json[Print JSON]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(report)
_arguments "${_arguments_options[@]}" : \
'--output=[The HTML file to write]:FILE:_files' \
'--address=[The shim to ask \[default\: from --listen, preferring a unix socket\]]:ADDRESS:_default' \
'*--listen=[Where to listen\: HOST\:PORT or unix\:///PATH. Repeatable]:ADDRESS:_default' \
'*--admin-listen=[Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable]:ADDRESS:_default' \
'--tls-cert=[A certificate chain, which makes the TCP addresses of --listen HTTPS]:FILE:_files' \
'--tls-key=[Its private key]:FILE:_files' \
'--tls-client-ca=[Require client certificates from this CA]:FILE:_files' \
'--lend-certificate=[Let other hosts use the shim'\''s client certificate, with none of their own]::BOOL:_default' \
'*--allow-write-from=[Refuse writes from other networks. Repeatable \[default\: the agent'\''s allow_write_http_from\]]:CIDR:_default' \
'--forward-proxy=[Serve HTTP_PROXY clients, for cluster members only]::BOOL:_default' \
'*--forward-allow=[Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable]:HOST:PORT:_default' \
'--relay=[Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them]::BOOL:_default' \
'--address-per-caller=[Toward an agent on IPv4 loopback, send each caller'\''s reads from loopback addresses of their own]::BOOL:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--state-dir=[Where the ledger and pending removals are kept \[default\: \$STATE_DIRECTORY, else \$XDG_STATE_HOME/consul-shim\]]:DIR:_files' \
'--fallback-token-file=[A file with the shim'\''s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)]:FILE:_files' \
'--fallback-trust=[When a dead token'\''s deregister is retried with the fallback token]:RULE:((registrant\:"Only for an instance that the same token registered through the shim"
any\:"For any instance on the agent'\''s own node, and so for any made-up token"))' \
'*--fallback-service=[Limit that to service names that match. Repeatable]:GLOB:_default' \
'--fan-out=[Which linked instances a removal takes along]:MODE:((both\:"A destination takes its proxies, and a last proxy takes its destination"
proxies\:"Only a destination takes its proxies"
off\:"Nothing takes anything with it"))' \
'--orphan-grace=[How long an instance must stay away from the agent before its links and its catalog entry are removed]:DURATION:_default' \
'--catalog-fallback=[How far an ID that the agent does not have is looked for]:WHERE:((all\:"On the agent'\''s own node, and then on every other"
own-node\:"Only on the agent'\''s own node"
off\:"Nowhere"))' \
'--spare-healthy=[Keep a healthy destination when its proxy goes, and a healthy instance on another node]::BOOL:_default' \
'--route-to-owner=[Deregister an ID that lives on exactly one other node at that node'\''s agent]::BOOL:_default' \
'--route-catalog=[Carry a catalog deregister for a live node on to that node'\''s agent, which would otherwise restore the instance]::BOOL:_default' \
'--route-copies=[Deregister an instance on every agent that has it with the same ID, name, port and explicit address]::BOOL:_default' \
'--protect-owners=[Keep catalog syncers from deregistering each other'\''s instances]::BOOL:_default' \
'--owner-lease=[How long a catalog register protects an instance]:DURATION:_default' \
'--restore=[Put back an instance that its agent has lost, or that the shim took along with one that has returned]::BOOL:_default' \
'--dry-run=[Repair, eject and restore nothing, and log what would have been done]::BOOL:_default' \
'--publish=[Write this shim'\''s state to Consul'\''s KV store, for status --fleet, history --fleet and report --fleet]::BOOL:_default' \
'--eject=[Keep an instance out of traffic while its port is closed, or is another service'\''s]::BOOL:_default' \
'--reap-dead-after=[Deregister an instance that has had no passing check and a closed port for this long \[default\: never\]]:DURATION:_default' \
'--reap-replaced-after=[Deregister an instance this long after a newer one has taken its name, tags, address and port \[default\: never\]]:DURATION:_default' \
'--reap-dead-nodes-after=[Remove a member'\''s instances from the catalog once it has been failed for this long \[default\: never\]]:DURATION:_default' \
'*--reap-service=[Reap only the service names that match. Repeatable]:GLOB:_default' \
'*--reap-except=[Never eject or reap the service names that match. Repeatable]:GLOB:_default' \
'--header-timeout=[For a new connection'\''s TLS handshake, and again for its first request'\''s headers]:DURATION:_default' \
'--idle-timeout=[For each later request'\''s headers. Keep it above Go'\''s 90s]:DURATION:_default' \
'--stall-timeout=[For a client that stops sending its body, or reading its reply]:DURATION:_default' \
'--write-timeout=[For the agent'\''s answer to a register, a deregister, or a lookup of the shim'\''s]:DURATION:_default' \
'--max-connections=[Client connections \[default\: as many as file descriptors allow\]]:COUNT:_default' \
'--max-ledger=[Ledger entries, and likewise links, leases and ports]:COUNT:_default' \
'--max-pending=[Pending removals]:COUNT:_default' \
'--max-recent=[Instances remembered after they have left this node, and likewise other nodes]:COUNT:_default' \
'--max-definitions-mib=[The memory, in MiB, for the definitions from which instances are restored]:MIB:_default' \
'--max-history-mib=[The size on disk, in MiB, of the history of instances that have left]:MIB:_default' \
'--log-format=[How log lines are written]:FORMAT:(text json)' \
'--log-level=[error, warn, info or debug]:LEVEL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'(--address)--fleet[Cover every shim that has --publish, by asking Consul]' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(pause)
_arguments "${_arguments_options[@]}" : \
'--reason=[Why, for whoever finds the fleet paused]:TEXT:_default' \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(resume)
_arguments "${_arguments_options[@]}" : \
'--upstream=[The agent\: HOST\:PORT, http\://, https\:// or unix\://. Never taken from CONSUL_HTTP_ADDR]:ADDRESS:_default' \
'--agent-port=[The HTTP port of other members'\'' agents \[default\: the upstream'\''s\]]:PORT:_default' \
'--upstream-max-conns=[The agent'\''s limits.http_max_conns_per_client, or 0 for none \[default\: learned from the agent, else 200\]]:COUNT:_default' \
'--upstream-ca-file=[CA certificates to verify agents with (or CONSUL_CACERT) \[default\: the system'\''s\]]:FILE:_files' \
'--upstream-ca-path=[A directory of CA certificates (or CONSUL_CAPATH)]:DIR:_files' \
'--upstream-cert=[A client certificate to show to agents (or CONSUL_CLIENT_CERT)]:FILE:_files' \
'--upstream-key=[Its private key (or CONSUL_CLIENT_KEY)]:FILE:_files' \
'--upstream-server-name=[The name to expect in agents'\'' certificates (or CONSUL_TLS_SERVER_NAME)]:NAME:_default' \
'--upstream-verify=[Whether to verify agents'\'' certificates (or CONSUL_HTTP_SSL_VERIFY)]::BOOL:_default' \
'--config=[A TOML file of settings, which variables and flags override]:FILE:_files' \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(completions)
_arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
':shell:(bash elvish fish powershell zsh)' \
&& ret=0
;;
(manual)
_arguments "${_arguments_options[@]}" : \
'-h[Print help]' \
'--help[Print help]' \
&& ret=0
;;
(help)
_arguments "${_arguments_options[@]}" : \
":: :_consul-shim__subcmd__help_commands" \
"*::: :->help" \
&& ret=0

    case $state in
    (help)
        words=($line[1] "${words[@]}")
        (( CURRENT += 1 ))
        curcontext="${curcontext%:*:*}:consul-shim-help-command-$line[1]:"
        case $line[1] in
            (serve)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(sweep)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(purge)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(doctor)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(validate)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(status)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(history)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(restore)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(report)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(pause)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(resume)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(completions)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(manual)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
(help)
_arguments "${_arguments_options[@]}" : \
&& ret=0
;;
        esac
    ;;
esac
;;
        esac
    ;;
esac
}

(( $+functions[_consul-shim_commands] )) ||
_consul-shim_commands() {
    local commands; commands=(
'serve:Run the proxy' \
'sweep:List the suspects across the datacenter, and with --apply remove them' \
'purge:List the instances that match, alive or not, and with --apply remove them' \
'doctor:Check a set-up before it takes traffic, from the same settings as serve' \
'validate:Check the settings and their certificates, without asking Consul' \
'status:Show what is ejected, suspect or stuck, on this host or across the fleet' \
'history:Show the instances that have left, why, and at whose request' \
'restore:List instances that have left, and with --apply put them back' \
'report:Write the hosts, their problems and their history to one HTML file' \
'pause:Stop everything that the shims do by themselves, on every host' \
'resume:End a pause' \
'completions:Print completions for a shell' \
'manual:Print the manual page' \
'help:Print this message or the help of the given subcommand(s)' \
    )
    _describe -t commands 'consul-shim commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__completions_commands] )) ||
_consul-shim__subcmd__completions_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim completions commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__doctor_commands] )) ||
_consul-shim__subcmd__doctor_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim doctor commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help_commands] )) ||
_consul-shim__subcmd__help_commands() {
    local commands; commands=(
'serve:Run the proxy' \
'sweep:List the suspects across the datacenter, and with --apply remove them' \
'purge:List the instances that match, alive or not, and with --apply remove them' \
'doctor:Check a set-up before it takes traffic, from the same settings as serve' \
'validate:Check the settings and their certificates, without asking Consul' \
'status:Show what is ejected, suspect or stuck, on this host or across the fleet' \
'history:Show the instances that have left, why, and at whose request' \
'restore:List instances that have left, and with --apply put them back' \
'report:Write the hosts, their problems and their history to one HTML file' \
'pause:Stop everything that the shims do by themselves, on every host' \
'resume:End a pause' \
'completions:Print completions for a shell' \
'manual:Print the manual page' \
'help:Print this message or the help of the given subcommand(s)' \
    )
    _describe -t commands 'consul-shim help commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__completions_commands] )) ||
_consul-shim__subcmd__help__subcmd__completions_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help completions commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__doctor_commands] )) ||
_consul-shim__subcmd__help__subcmd__doctor_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help doctor commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__help_commands] )) ||
_consul-shim__subcmd__help__subcmd__help_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help help commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__history_commands] )) ||
_consul-shim__subcmd__help__subcmd__history_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help history commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__manual_commands] )) ||
_consul-shim__subcmd__help__subcmd__manual_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help manual commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__pause_commands] )) ||
_consul-shim__subcmd__help__subcmd__pause_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help pause commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__purge_commands] )) ||
_consul-shim__subcmd__help__subcmd__purge_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help purge commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__report_commands] )) ||
_consul-shim__subcmd__help__subcmd__report_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help report commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__restore_commands] )) ||
_consul-shim__subcmd__help__subcmd__restore_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help restore commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__resume_commands] )) ||
_consul-shim__subcmd__help__subcmd__resume_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help resume commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__serve_commands] )) ||
_consul-shim__subcmd__help__subcmd__serve_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help serve commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__status_commands] )) ||
_consul-shim__subcmd__help__subcmd__status_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help status commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__sweep_commands] )) ||
_consul-shim__subcmd__help__subcmd__sweep_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help sweep commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__help__subcmd__validate_commands] )) ||
_consul-shim__subcmd__help__subcmd__validate_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim help validate commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__history_commands] )) ||
_consul-shim__subcmd__history_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim history commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__manual_commands] )) ||
_consul-shim__subcmd__manual_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim manual commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__pause_commands] )) ||
_consul-shim__subcmd__pause_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim pause commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__purge_commands] )) ||
_consul-shim__subcmd__purge_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim purge commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__report_commands] )) ||
_consul-shim__subcmd__report_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim report commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__restore_commands] )) ||
_consul-shim__subcmd__restore_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim restore commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__resume_commands] )) ||
_consul-shim__subcmd__resume_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim resume commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__serve_commands] )) ||
_consul-shim__subcmd__serve_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim serve commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__status_commands] )) ||
_consul-shim__subcmd__status_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim status commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__sweep_commands] )) ||
_consul-shim__subcmd__sweep_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim sweep commands' commands "$@"
}
(( $+functions[_consul-shim__subcmd__validate_commands] )) ||
_consul-shim__subcmd__validate_commands() {
    local commands; commands=()
    _describe -t commands 'consul-shim validate commands' commands "$@"
}

if [ "$funcstack[1]" = "_consul-shim" ]; then
    _consul-shim "$@"
else
    compdef _consul-shim consul-shim
fi
