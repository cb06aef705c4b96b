"""The feature spec: its TOML schema, the built-in specs, and the plan that is compiled from it."""
