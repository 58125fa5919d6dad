"""What operators share that attend to listed rows of paged caches, with lengths on the device."""
