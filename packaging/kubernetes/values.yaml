# What is left empty stays as driver.yaml has it.

# Where you have pushed the image that Containerfile builds, with its tag.
image: ""
imagePullPolicy: ""
# Such as [{name: registry}].
imagePullSecrets: []

# Labels that a node needs, besides Linux's, to run the driver.
nodeSelector: {}
# Vendors' tools count towards a limit.
resources: {}
# Keep it above the longest program_timeout, or an upgrade can cut a load short.
terminationGracePeriodSeconds: null

# Paths on the nodes: devlease's config.toml, the kubelet's --root-dir, and a folder in which the
# engine looks for CDI specs.
config: ""
kubeletDir: ""
cdiDir: ""

# A DeviceClass for each entry, such as npu.example.com: npu. Its value is the pool that it selects.
# gpu.devlease.io and fpga.devlease.io are there unless you set them to "".
classes: {}
