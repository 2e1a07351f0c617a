# For consul-k8s 1.x, which runs servers and no client agents. With client agents, use kubernetes-agents.yaml.
# One shim stands in front of one server, and clients of the catalog API set CONSUL_HTTP_ADDR to consul-shim:8550.
# Apply it in Consul's namespace. With ACLs on, first: kubectl create secret generic consul-shim --from-file=token
apiVersion: v1
kind: Service
metadata:
  name: consul-shim
spec:
  selector: { app: consul-shim }
  ports:
    - { name: http, port: 8550, targetPort: http }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: consul-shim
spec:
  # Each shim has a ledger and leases of its own, so all callers must reach the same one.
  replicas: 1
  serviceName: consul-shim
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
      # The service's name would otherwise give the pod variables that start with CONSUL_SHIM_.
      enableServiceLinks: false
      securityContext: { fsGroup: 10001 }
      containers:
        - name: consul-shim
          # Built from config/Dockerfile, and pushed to your own registry.
          image: consul-shim:0.3.0
          env:
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            # One server's own name, with global.name=consul. The name of their service is several agents.
            - { name: CONSUL_SHIM_UPSTREAM, value: "http://consul-server-0.consul-server:8500" }
            # The shim takes brackets around an address of either family. Loopback is for `status` and `history`.
            - { name: CONSUL_SHIM_LISTEN, value: "[$(POD_IP)]:8550,127.0.0.1:8550" }
            - { name: CONSUL_SHIM_ADMIN_LISTEN, value: "[$(POD_IP)]:8551" }
            - { name: CONSUL_SHIM_FALLBACK_TOKEN_FILE, value: /etc/consul-shim/token }
            - { name: CONSUL_SHIM_LOG_FORMAT, value: json }
          ports:
            - { name: http, containerPort: 8550 }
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
        - name: token
          secret: { secretName: consul-shim, optional: true, defaultMode: 0440 }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
