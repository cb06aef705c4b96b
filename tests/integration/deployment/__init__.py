"""Tests of the Helm chart, the alerts, the images and the Compose file."""
