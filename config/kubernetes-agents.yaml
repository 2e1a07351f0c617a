# For a cluster with a Consul client agent on each node, which consul-k8s 1.x runs only with client.enabled=true.
# Without client agents, use kubernetes.yaml. Pods set CONSUL_HTTP_ADDR to [$(HOST_IP)]:8550, or leave out the
# brackets if the nodes have IPv4 addresses.
# With ACLs on, first: kubectl create secret generic consul-shim --from-file=token
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: consul-shim
spec:
  selector:
    matchLabels: { app: consul-shim }
  template:
    metadata:
      # Prometheus's usual scrape of annotated pods copies their labels, and the alerts need this job name.
      labels: { app: consul-shim, job: consul-shim }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8551"
        prometheus.io/path: /_shim/metrics
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 15
      initContainers:
        # The kubelet creates a hostPath directory for root.
        - name: own-state
          image: consul-shim:0.3.0
          command: [chown, "10001:10001", /var/lib/consul-shim]
          securityContext: { runAsUser: 0 }
          volumeMounts:
            - { name: state, mountPath: /var/lib/consul-shim }
      containers:
        - name: consul-shim
          # Built from config/Dockerfile, and pushed to your own registry.
          image: consul-shim:0.3.0
          env:
            - name: HOST_IP
              valueFrom: { fieldRef: { fieldPath: status.hostIP } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            # The shim takes brackets around an address of either family. Loopback is for `status` and `history`.
            - { name: CONSUL_SHIM_UPSTREAM, value: "http://[$(HOST_IP)]:8500" }
            - { name: CONSUL_SHIM_LISTEN, value: "[$(POD_IP)]:8550,127.0.0.1:8550" }
            - { name: CONSUL_SHIM_ADMIN_LISTEN, value: "[$(POD_IP)]:8551" }
            - { name: CONSUL_SHIM_FALLBACK_TOKEN_FILE, value: /etc/consul-shim/token }
            - { name: CONSUL_SHIM_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 8550, hostPort: 8550 }
            - { name: admin, containerPort: 8551 }
          livenessProbe:
            httpGet: { path: /_shim/health, port: admin }
          readinessProbe:
            httpGet: { path: /_shim/ready, port: admin }
          resources:
            requests: { cpu: 10m, memory: 32Mi }
            limits: { memory: 256Mi }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /var/lib/consul-shim }
            - { name: token, mountPath: /etc/consul-shim, readOnly: true }
      volumes:
        # The ledger and pending removals belong to the node, and must outlive the pod.
        - name: state
          hostPath: { path: /var/lib/consul-shim, type: DirectoryOrCreate }
        - name: token
          secret: { secretName: consul-shim, optional: true }
