# Every replica mounts the store, so its storage class needs ReadWriteMany, flock and atomic renames, as NFS 4 has.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: opserve-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 80Gi # the default quota is 64GiB
