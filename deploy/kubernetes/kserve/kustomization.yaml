resources: [../shared, inference-service.yaml]
images:
  - {name: opserve, newName: registry.example.com/opserve, newTag: cpu}
