# Serve adds replicas as requests queue, and KubeRay adds pods to hold them. Clients call opserve-serve-svc:8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: opserve
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000, keep_alive_timeout_s: 620}
    applications:
      - name: opserve
        import_path: opserve_service.ray_serve:build
        args: {data_dir: /data, cache_dir: /cache, key_file: /etc/opserve/keys, threads: 4, min_replicas: 2, max_replicas: 8}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token} # for Ray's own ports; KubeRay makes the secret
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no replica runs here
      template:
        spec:
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-head
              image: opserve
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              volumeMounts: # the application is built, and its keys checked, here
                - {name: keys, mountPath: /etc/opserve, readOnly: true}
          volumes:
            - {name: keys, secret: {secretName: opserve-keys}}
    workerGroupSpecs:
      - groupName: cpu
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {num-cpus: "4"}
        template:
          spec:
            enableServiceLinks: false
            terminationGracePeriodSeconds: 45
            securityContext: {runAsNonRoot: true, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
            containers:
              - name: ray-worker
                image: opserve
                resources:
                  limits: {cpu: "5", memory: 10Gi} # a replica's four CPUs, and one for Ray's proxy
                volumeMounts:
                  - {name: store, mountPath: /data}
                  - {name: cache, mountPath: /cache}
                  - {name: keys, mountPath: /etc/opserve, readOnly: true}
            volumes:
              - {name: store, persistentVolumeClaim: {claimName: opserve-store}}
              - {name: cache, emptyDir: {}}
              - {name: keys, secret: {secretName: opserve-keys}}
