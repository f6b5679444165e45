"""What a process tells the outside: metrics, logs and readiness."""
