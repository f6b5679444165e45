# A custom predictor. Every registered graph is a model under /v2, and /v1 is there too.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: opserve
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment # Knative refuses writable volumes by default
spec:
  predictor:
    minReplicas: 2
    maxReplicas: 8
    scaleMetric: cpu
    scaleTarget: 60
    enableServiceLinks: false
    terminationGracePeriodSeconds: 45
    securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
    containers:
      - name: kserve-container
        image: opserve
        env:
          - {name: OPSERVE_KEY_FILE, value: /etc/opserve/keys}
          - {name: OPSERVE_CACHE_DIR, value: /cache}
          - {name: OPSERVE_DRAIN_DELAY_SECONDS, value: "5"}
        ports:
          - {containerPort: 8000, protocol: TCP}
        resources:
          requests: {cpu: "4", memory: 8Gi}
          limits: {cpu: "4", memory: 8Gi}
        readinessProbe: {httpGet: {path: /v2/health/ready, port: 8000}, periodSeconds: 2, timeoutSeconds: 2}
        livenessProbe: {httpGet: {path: /v2/health/live, port: 8000}, timeoutSeconds: 5, failureThreshold: 6}
        securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
          - {name: store, mountPath: /data}
          - {name: cache, mountPath: /cache}
          - {name: keys, mountPath: /etc/opserve, readOnly: true}
    volumes:
      - {name: store, persistentVolumeClaim: {claimName: opserve-store}}
      - {name: cache, emptyDir: {}}
      - {name: keys, secret: {secretName: opserve-keys}}
