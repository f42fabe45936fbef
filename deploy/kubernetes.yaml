# Two servers, two controllers and a trainer, on your PostgreSQL, S3 and MLflow.
# docs/operations.md says how to make the ConfigMap and the Secret that are both named spar.
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: spar-serve}
spec:
  serviceName: spar-serve
  replicas: 2
  selector: {matchLabels: {app: spar-serve}}
  template:
    metadata: {labels: {app: spar-serve}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: serve
          image: spar
          args: [serve]
          envFrom: [{secretRef: {name: spar}}]
          resources: {requests: {cpu: "1", memory: 256Mi}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 30, timeoutSeconds: 5}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: settings, mountPath: /workspace/spar.toml, subPath: spar.toml}
      volumes: [{name: settings, configMap: {name: spar}}]
  volumeClaimTemplates:
    - metadata: {name: workspace}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: spar-serve}
spec:
  selector: {app: spar-serve}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: spar-control}
spec:
  serviceName: spar-control
  replicas: 2
  selector: {matchLabels: {app: spar-control}}
  template:
    metadata: {labels: {app: spar-control}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: control
          image: spar
          args: [control, --port, "8400"]
          envFrom: [{secretRef: {name: spar}}]
          resources: {requests: {cpu: "2", memory: 1Gi}}
          ports: [{name: http, containerPort: 8400}]
          readinessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2}
          livenessProbe: {httpGet: {path: /healthz, port: http}, initialDelaySeconds: 30, timeoutSeconds: 5}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: settings, mountPath: /workspace/spar.toml, subPath: spar.toml}
      volumes: [{name: settings, configMap: {name: spar}}]
  volumeClaimTemplates:
    - metadata: {name: workspace}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
---
apiVersion: v1
kind: Service
metadata: {name: spar-control}
spec:
  selector: {app: spar-control}
  ports: [{name: http, port: 8400}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: spar-train}
spec:
  serviceName: spar-train
  replicas: 1
  selector: {matchLabels: {app: spar-train}}
  template:
    metadata: {labels: {app: spar-train}}
    spec:
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: train
          image: spar
          args: [train]
          envFrom: [{secretRef: {name: spar}}]
          resources: {requests: {cpu: "1", memory: 3Gi}}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: settings, mountPath: /workspace/spar.toml, subPath: spar.toml}
      volumes: [{name: settings, configMap: {name: spar}}]
  volumeClaimTemplates:
    - metadata: {name: workspace}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
