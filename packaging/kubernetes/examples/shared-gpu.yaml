# A slot on a GPU whose pool has max_shared, and 10 GB of its memory.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: shared-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.devlease.io
            capacity:
              requests:
                slots: 1
                memory: 10G
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-gpu
spec:
  restartPolicy: Never
  resourceClaims:
    - name: devices
      resourceClaimTemplateName: shared-gpu
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'echo "$DEVLEASE_DEVICES $DEVLEASE_MEMORY"']
      resources:
        claims:
          - name: devices
