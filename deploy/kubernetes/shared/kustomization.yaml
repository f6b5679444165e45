# What every variant needs. First write `name role key` lines to the file `keys` here; git ignores it.
resources: [store.yaml]
secretGenerator:
  - name: opserve-keys
    files: [keys]
    options:
      disableNameSuffixHash: true # servers read the file again when it changes, so new keys need no rollout
