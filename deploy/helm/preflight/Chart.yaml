apiVersion: v2
name: preflight
description: Checks a pool of GPU nodes, once or every night, and names the node, link or setting at fault.
type: application
version: 0.1.0
kubeVersion: ">=1.27.0-0"
