apiVersion: v2
name: bayesctr
description: Click-through rates with their uncertainty, for real-time ad bidders
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [ctr, advertising, bayesian, online-learning]
