apiVersion: v2
name: weir
description: weir gateways in front of a fleet of vLLM servers
type: application
version: 0.2.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
