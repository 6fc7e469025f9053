# This folder is both a chart and a Kustomize base. The templates read the base's manifests.
apiVersion: v2
name: devlease
description: Offers devlease's pools of GPUs, FPGAs and other devices through Dynamic Resource Allocation
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.2-0"
