resources: [../shared, ray-service.yaml]
images:
  - {name: opserve, newName: registry.example.com/opserve, newTag: ray}
