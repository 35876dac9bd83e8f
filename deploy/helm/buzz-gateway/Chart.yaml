apiVersion: v2
name: buzz-gateway
description: Keeps a team's ACP agents answering in Buzz.
type: application
version: 0.2.0
appVersion: 0.2.0
