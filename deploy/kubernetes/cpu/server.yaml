apiVersion: apps/v1
kind: Deployment
metadata:
  name: opserve
spec:
  selector:
    matchLabels: {app: opserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: opserve}
    spec:
      # Service links would set OPSERVE_PORT to a tcp:// address, which the server would take for its own setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # past the drain's delay and its 30 s
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: opserve
          image: opserve
          env:
            - {name: OPSERVE_KEY_FILE, value: /etc/opserve/keys}
            - {name: OPSERVE_CACHE_DIR, value: /cache} # packed weights are mapped, so they belong on a local disk
            - {name: OPSERVE_DRAIN_DELAY_SECONDS, value: "5"} # while the Service stops sending calls here
          ports:
            - {name: http, containerPort: 8000}
          resources: # the server takes its threads and its memory budget from the limits
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: cache, mountPath: /cache}
            - {name: keys, mountPath: /etc/opserve, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: store, persistentVolumeClaim: {claimName: opserve-store}}
        - {name: cache, emptyDir: {}}
        - {name: keys, secret: {secretName: opserve-keys}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: opserve
spec:
  selector: {app: opserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
