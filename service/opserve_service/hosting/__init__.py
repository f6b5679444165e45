"""What starts, watches and stops serving processes."""
