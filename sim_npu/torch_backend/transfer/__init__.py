"""The layer over Mooncake, which moves caches between engines. The real library moves the bytes."""
