"""Connect to Redis, directly or through Sentinel, or run an embedded Redis server."""
