# The cpu variant, with one GPU for each pod.
resources: [../cpu]
images:
  - {name: registry.example.com/opserve, newTag: cuda}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: opserve}
      spec:
        template:
          spec:
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: opserve
                resources: {limits: {nvidia.com/gpu: "1"}}
  # CPU use says little about a GPU's load. This metric needs an adapter, such as prometheus-adapter.
  - patch: |
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: opserve}
      spec:
        minReplicas: 1
        metrics:
          - type: Pods
            pods:
              metric: {name: opserve_requests_in_flight}
              target: {type: AverageValue, averageValue: "8"}
