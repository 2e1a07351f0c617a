# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_consul_shim_global_optspecs
    string join \n h/help V/version
end

function __fish_consul_shim_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_consul_shim_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_consul_shim_using_subcommand
    set -l cmd (__fish_consul_shim_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c consul-shim -n "__fish_consul_shim_needs_command" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -s V -l version -d 'Print version'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "serve" -d 'Run the proxy'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "sweep" -d 'List the suspects across the datacenter, and with --apply remove them'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "purge" -d 'List the instances that match, alive or not, and with --apply remove them'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "doctor" -d 'Check a set-up before it takes traffic, from the same settings as serve'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "validate" -d 'Check the settings and their certificates, without asking Consul'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "status" -d 'Show what is ejected, suspect or stuck, on this host or across the fleet'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "history" -d 'Show the instances that have left, why, and at whose request'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "restore" -d 'List instances that have left, and with --apply put them back'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "report" -d 'Write the hosts, their problems and their history to one HTML file'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "pause" -d 'Stop everything that the shims do by themselves, on every host'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "resume" -d 'End a pause'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "completions" -d 'Print completions for a shell'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "manual" -d 'Print the manual page'
complete -c consul-shim -n "__fish_consul_shim_needs_command" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand serve" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l critical-for -d 'The same, but watch for this long and list only those that are critical throughout' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l node -d 'Only on this node. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l service -d 'Only this service. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l tag -d 'Only with this tag. Repeat it to require several' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l node-meta -d 'Only on nodes with this metadata. Repeat it to require several' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l namespace -d 'The namespace, on Consul Enterprise [default: the token\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l partition -d 'The admin partition, on Consul Enterprise [default: the token\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l max-removals -d 'Remove nothing if more than this many instances and nodes would go' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l rate -d 'The most instances to remove in a second' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l fallback-token-file -d 'The shim\'s own token, which is used if CONSUL_HTTP_TOKEN and CONSUL_HTTP_TOKEN_FILE are not set' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l agents -d 'Compare every live agent with the catalog, not only the upstream'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l critical -d 'Also list instances on live nodes whose checks have all failed, and whose port is not open'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l replaced -d 'Also list instances that a newer one has replaced, on the same address and port'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l probe -d 'Also list instances with no passing check whose port refuses this host\'s connection'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l check -d 'Exit 2 if anything is suspect or out of sync, and 1 if a selected node does not exist'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l force -d 'Apply even if more than half of the members look dead'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l apply -d 'Remove what is listed'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -l json -d 'Print JSON'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand sweep" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l id -d 'Only the instance with this ID. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l node -d 'Only on this node. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l service -d 'Only this service. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l tag -d 'Only with this tag. Repeat it to require several' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l node-meta -d 'Only on nodes with this metadata. Repeat it to require several' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l namespace -d 'The namespace, on Consul Enterprise [default: the token\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l partition -d 'The admin partition, on Consul Enterprise [default: the token\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l max-removals -d 'Remove nothing if more than this many instances and nodes would go' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l rate -d 'The most instances to remove in a second' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l fallback-token-file -d 'The shim\'s own token, which is used if CONSUL_HTTP_TOKEN and CONSUL_HTTP_TOKEN_FILE are not set' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l apply -d 'Remove what is listed'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -l json -d 'Print JSON'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand purge" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -l json -d 'Print JSON'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand doctor" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand validate" -s h -l help -d 'Print help (see more with \'--help\')'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l address -d 'The shim to ask [default: from --listen, preferring a unix socket]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l fleet -d 'Show every shim that has --publish, and the members that have none, by asking Consul'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -l json -d 'Print JSON'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand status" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l id -d 'Only the instances with this ID, which may be a glob, and those that went with them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l service -d 'Only instances of this service, which may be a glob' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l since -d 'Only from this time on: a duration such as 2h or 3d, or a time such as 03:00 or 2026-03-01T02:55' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l limit -d 'Show the newest so many' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l address -d 'The shim to ask [default: from --listen, preferring a unix socket]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l fleet -d 'Search every shim that has --publish, by asking Consul'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -l json -d 'Print JSON'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand history" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l id -d 'The instances with this ID, which may be a glob, and those that went with them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l service -d 'The instances of this service, which may be a glob' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l since -d 'What has left from this time on: a duration such as 2h or 3d, or a time such as 03:00 or 2026-03-01T02:55' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l from -d 'What sweep or purge has removed, going by its JSON report. This needs no running shim' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l address -d 'The shim to ask [default: from --listen, preferring a unix socket]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l apply -d 'Restore what is listed'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -l json -d 'Print JSON'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand restore" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l output -d 'The HTML file to write' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l address -d 'The shim to ask [default: from --listen, preferring a unix socket]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l listen -d 'Where to listen: HOST:PORT or unix:///PATH. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l admin-listen -d 'Where to serve health, readiness and metrics over plain HTTP, and proxy nothing. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l tls-cert -d 'A certificate chain, which makes the TCP addresses of --listen HTTPS' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l tls-key -d 'Its private key' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l tls-client-ca -d 'Require client certificates from this CA' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l lend-certificate -d 'Let other hosts use the shim\'s client certificate, with none of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l allow-write-from -d 'Refuse writes from other networks. Repeatable [default: the agent\'s allow_write_http_from]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l forward-proxy -d 'Serve HTTP_PROXY clients, for cluster members only' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l forward-allow -d 'Another target that HTTP_PROXY clients may reach. A name also covers its addresses. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l relay -d 'Pass plain HTTP/1.1 requests on as the bytes that came, which costs less than decoding them' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l address-per-caller -d 'Toward an agent on IPv4 loopback, send each caller\'s reads from loopback addresses of their own' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l state-dir -d 'Where the ledger and pending removals are kept [default: $STATE_DIRECTORY, else $XDG_STATE_HOME/consul-shim]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l fallback-token-file -d 'A file with the shim\'s own token (or set CONSUL_SHIM_FALLBACK_TOKEN)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l fallback-trust -d 'When a dead token\'s deregister is retried with the fallback token' -r -f -a "registrant\t'Only for an instance that the same token registered through the shim'
any\t'For any instance on the agent\'s own node, and so for any made-up token'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l fallback-service -d 'Limit that to service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l fan-out -d 'Which linked instances a removal takes along' -r -f -a "both\t'A destination takes its proxies, and a last proxy takes its destination'
proxies\t'Only a destination takes its proxies'
off\t'Nothing takes anything with it'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l orphan-grace -d 'How long an instance must stay away from the agent before its links and its catalog entry are removed' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l catalog-fallback -d 'How far an ID that the agent does not have is looked for' -r -f -a "all\t'On the agent\'s own node, and then on every other'
own-node\t'Only on the agent\'s own node'
off\t'Nowhere'"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l spare-healthy -d 'Keep a healthy destination when its proxy goes, and a healthy instance on another node' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l route-to-owner -d 'Deregister an ID that lives on exactly one other node at that node\'s agent' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l route-catalog -d 'Carry a catalog deregister for a live node on to that node\'s agent, which would otherwise restore the instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l route-copies -d 'Deregister an instance on every agent that has it with the same ID, name, port and explicit address' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l protect-owners -d 'Keep catalog syncers from deregistering each other\'s instances' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l owner-lease -d 'How long a catalog register protects an instance' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l restore -d 'Put back an instance that its agent has lost, or that the shim took along with one that has returned' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l dry-run -d 'Repair, eject and restore nothing, and log what would have been done' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l publish -d 'Write this shim\'s state to Consul\'s KV store, for status --fleet, history --fleet and report --fleet' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l eject -d 'Keep an instance out of traffic while its port is closed, or is another service\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l reap-dead-after -d 'Deregister an instance that has had no passing check and a closed port for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l reap-replaced-after -d 'Deregister an instance this long after a newer one has taken its name, tags, address and port [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l reap-dead-nodes-after -d 'Remove a member\'s instances from the catalog once it has been failed for this long [default: never]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l reap-service -d 'Reap only the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l reap-except -d 'Never eject or reap the service names that match. Repeatable' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l header-timeout -d 'For a new connection\'s TLS handshake, and again for its first request\'s headers' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l idle-timeout -d 'For each later request\'s headers. Keep it above Go\'s 90s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l stall-timeout -d 'For a client that stops sending its body, or reading its reply' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l write-timeout -d 'For the agent\'s answer to a register, a deregister, or a lookup of the shim\'s' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l max-connections -d 'Client connections [default: as many as file descriptors allow]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l max-ledger -d 'Ledger entries, and likewise links, leases and ports' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l max-pending -d 'Pending removals' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l max-recent -d 'Instances remembered after they have left this node, and likewise other nodes' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l max-definitions-mib -d 'The memory, in MiB, for the definitions from which instances are restored' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l max-history-mib -d 'The size on disk, in MiB, of the history of instances that have left' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l log-format -d 'How log lines are written' -r -f -a "text\t''
json\t''"
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l log-level -d 'error, warn, info or debug' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -l fleet -d 'Cover every shim that has --publish, by asking Consul'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand report" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l reason -d 'Why, for whoever finds the fleet paused' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand pause" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream -d 'The agent: HOST:PORT, http://, https:// or unix://. Never taken from CONSUL_HTTP_ADDR' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l agent-port -d 'The HTTP port of other members\' agents [default: the upstream\'s]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-max-conns -d 'The agent\'s limits.http_max_conns_per_client, or 0 for none [default: learned from the agent, else 200]' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-ca-file -d 'CA certificates to verify agents with (or CONSUL_CACERT) [default: the system\'s]' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-ca-path -d 'A directory of CA certificates (or CONSUL_CAPATH)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-cert -d 'A client certificate to show to agents (or CONSUL_CLIENT_CERT)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-key -d 'Its private key (or CONSUL_CLIENT_KEY)' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-server-name -d 'The name to expect in agents\' certificates (or CONSUL_TLS_SERVER_NAME)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l upstream-verify -d 'Whether to verify agents\' certificates (or CONSUL_HTTP_SSL_VERIFY)' -r
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -l config -d 'A TOML file of settings, which variables and flags override' -r -F
complete -c consul-shim -n "__fish_consul_shim_using_subcommand resume" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand completions" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand manual" -s h -l help -d 'Print help'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "serve" -d 'Run the proxy'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "sweep" -d 'List the suspects across the datacenter, and with --apply remove them'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "purge" -d 'List the instances that match, alive or not, and with --apply remove them'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "doctor" -d 'Check a set-up before it takes traffic, from the same settings as serve'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "validate" -d 'Check the settings and their certificates, without asking Consul'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "status" -d 'Show what is ejected, suspect or stuck, on this host or across the fleet'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "history" -d 'Show the instances that have left, why, and at whose request'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "restore" -d 'List instances that have left, and with --apply put them back'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "report" -d 'Write the hosts, their problems and their history to one HTML file'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "pause" -d 'Stop everything that the shims do by themselves, on every host'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "resume" -d 'End a pause'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "completions" -d 'Print completions for a shell'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "manual" -d 'Print the manual page'
complete -c consul-shim -n "__fish_consul_shim_using_subcommand help; and not __fish_seen_subcommand_from serve sweep purge doctor validate status history restore report pause resume completions manual help" -f -a "help" -d 'Print this message or the help of the given subcommand(s)'
