# One address for people and clients. A standby answers 503 without doing anything, so the request goes on to the other.
apiVersion: v1
kind: ConfigMap
metadata: {name: stageward-proxy}
data:
  default.conf: |
    upstream coordinators {
      server stageward-0:7410 max_fails=0;
      server stageward-1:7410 max_fails=0;
    }
    server {
      listen 7410;
      client_max_body_size 24m;
      location / {
        proxy_pass http://coordinators;
        proxy_set_header Host $http_host;
        proxy_connect_timeout 1s;
        proxy_next_upstream error timeout http_503 non_idempotent;
      }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: stageward-proxy}
spec:
  replicas: 2
  selector:
    matchLabels: {app: stageward-proxy}
  template:
    metadata:
      labels: {app: stageward-proxy}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: nginx
          image: nginxinc/nginx-unprivileged:stable
          readinessProbe: {tcpSocket: {port: 7410}}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/nginx/conf.d}
      volumes:
        - name: config
          configMap: {name: stageward-proxy}
---
apiVersion: v1
kind: Service
metadata: {name: stageward}
spec:
  selector: {app: stageward-proxy}
  ports:
    - {name: http, port: 7410}
